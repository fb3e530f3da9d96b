"""Which recordings the command is to align: one file, a folder or a manifest."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

MONO_SUFFIX = ".mono.flac"  # Of the copies that the command writes itself.
RECORDS = ".done"  # The folder in which it notes what it has written.
_MANIFESTS = (".json", ".jsonl", ".ndjson")
_TRANSCRIPTS = (".txt", ".vtt", ".srt")  # In the order in which they are preferred. An SRT may be the command's own.
_AUDIO = (
    ".aac .aif .aifc .aiff .amr .au .avi .caf .flac .m4a .m4b .m4v .mka .mkv .mov .mp2 .mp3 .mp4 .mpeg .mpg .oga .ogg "
    ".opus .sph .w64 .wav .webm .wma .wmv .wv"
)


class BadInputError(Exception):
    """Something that the user can mend. Its message says how."""


class Job(NamedTuple):
    audio: Path
    transcript: Path | str  # A file, or the text itself.
    language: str | None


def is_many(audio: Path) -> bool:
    return audio.is_dir() or audio.suffix.lower() in _MANIFESTS


def jobs_of(audio: Path, transcript: Path | None, language: str | None) -> list[Job | BadInputError]:
    """List the recordings. A fault that concerns only one of them takes its place in the list."""
    if not audio.exists():
        raise BadInputError(f"{audio}: No such file or directory.")
    if not is_many(audio):
        if transcript and not transcript.is_dir():
            return [Job(audio, transcript, language)]
        return [_paired(audio, _transcripts_in(transcript or audio.parent), language)]
    if transcript and not (audio.is_dir() and transcript.is_dir()):
        raise BadInputError(f"{audio} holds many recordings, so {transcript} cannot be their transcript. Leave it out.")
    jobs = list(_of_folder(audio, transcript or audio, language) if audio.is_dir() else _of_manifest(audio, language))
    if not jobs:
        raise BadInputError(f"{audio} holds no recordings. In a folder, their names end in one of: {_AUDIO}")
    return jobs


def _of_folder(folder: Path, transcripts: Path, language: str | None) -> Iterator[Job | BadInputError]:
    """Go through the subfolders too, but not through what is hidden, such as the ._talk.wav that macOS leaves."""
    own = _transcripts_in(transcripts)
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or (path.name.endswith(MONO_SUFFIX) and (folder / RECORDS).exists()):
            continue
        try:
            if path.is_dir():
                if path.resolve() not in (folder.resolve() / path.name).parents:  # A link may lead back up.
                    yield from _of_folder(path, transcripts / path.name, language)
            elif path.suffix.lower() in _AUDIO.split():
                yield _paired(path, own, language)
        except OSError as error:
            yield BadInputError(f"{path}: {error.strerror}.")


def _transcripts_in(folder: Path) -> dict[str, Path]:
    """Map each stem to its preferred transcript."""
    paths = sorted(folder.iterdir()) if folder.is_dir() else []
    return {path.stem: path for suffix in reversed(_TRANSCRIPTS) for path in paths if path.suffix.lower() == suffix}


def _paired(audio: Path, transcripts: dict[str, Path], language: str | None) -> Job | BadInputError:
    if transcript := transcripts.get(audio.name) or transcripts.get(audio.stem):
        return Job(audio, transcript, language)
    return BadInputError(f"{audio} has no transcript. Name one {audio.stem}.txt, {audio.stem}.srt or {audio.stem}.vtt.")


def _of_manifest(path: Path, language: str | None) -> Iterator[Job | BadInputError]:
    content = path.read_bytes()
    if b"\0" in content[:4]:
        raise BadInputError(f"{path} is not UTF-8 text. Save the manifest as UTF-8.")
    if content.lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"[", b"{\n", b"{\r")):
        raise BadInputError(f"{path} must have one whole JSON object on each line, with no list round them.")
    seen: dict[Path, int] = {}
    for number, line in enumerate(content.splitlines(), 1):
        try:
            if not (text := line.decode("utf-8-sig").strip()):
                continue
            job = _of_entry(json.loads(text), path.parent, language)
            if (first := seen.setdefault(job.audio.resolve(), number)) != number:
                raise ValueError(f"{job.audio} is on line {first} too. List each recording once, with all of its text")
            yield job
        except UnicodeError:
            yield BadInputError(f"{path}, line {number}: not UTF-8 text. Save the manifest as UTF-8.")
        except json.JSONDecodeError as error:
            advice = "Write one object on each line, and / in paths"
            yield BadInputError(f"{path}, line {number}: not JSON ({error.msg}, column {error.colno}). {advice}.")
        except ValueError as error:
            yield BadInputError(f"{path}, line {number}: {error}.")


def _of_entry(entry: object, folder: Path, language: str | None) -> Job:
    """Read NeMo's keys. Paths count from the manifest's folder."""
    keys = ("audio_filepath", "text", "text_filepath", "lang")
    given = {key: entry[key] for key in keys if entry.get(key) not in (None, "")} if isinstance(entry, dict) else {}
    if not isinstance(entry, dict) or "audio_filepath" not in given or ("text" in given) == ("text_filepath" in given):
        raise ValueError('it needs "audio_filepath", and either "text" or "text_filepath"')
    for key, value in given.items():
        if not isinstance(value, str):
            raise ValueError(f'"{key}" must be a string; got {value!r}')
    if entry.get("offset"):
        raise ValueError(f'"offset" is {entry["offset"]!r}, but recordings are aligned whole. Leave it out')
    transcript = given.get("text") or folder / given["text_filepath"]
    return Job(folder / given["audio_filepath"], transcript, given.get("lang", language))
