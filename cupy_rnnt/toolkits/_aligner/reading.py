"""Reading a recording's audio and its transcript from files."""

from __future__ import annotations

import html
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import soundfile
import srt
import webvtt
from numpy.typing import NDArray

from cupy_rnnt.toolkits._aligner.jobs import BadInputError
from cupy_rnnt.toolkits._aligner.transcript import FORMATTING, runs_of

_SRT_START = re.compile(r"\s*\d+\s*\n *\d+:\d+:\d+[,.]\d+ *-->")
_VOICE = re.compile(r"<v[ .]([^>]*)>")
_WORD_TIME = re.compile(r"<[\d:.]+>")
_HOLE_SECONDS = 0.1, 3600  # A shorter jump in the audio's times is rounding, and a longer one is another clock.


class Transcript(NamedTuple):
    text: str
    turns: list[int]  # The offsets at which WebVTT names another voice.


def read_text(source: Path | str, encoding: str) -> Transcript:
    """Read a transcript, or take the text itself. Of subtitles, only the cues' words are kept."""
    name, suffix = (source, source.suffix.lower()) if isinstance(source, Path) else ("the manifest's text", "")
    text = (_decoded(source, encoding) if isinstance(source, Path) else source).lstrip("\ufeff")
    try:
        if suffix == ".vtt" or text.startswith("WEBVTT"):
            transcript = _of_webvtt(text.lstrip())
        elif suffix == ".srt" or _SRT_START.match(text):
            transcript = _of_srt(text)
        else:
            transcript = Transcript(text, [])
    except (srt.SRTParseError, webvtt.errors.MalformedFileError, webvtt.errors.MalformedCaptionError) as error:
        raise BadInputError(
            f"{name} is not valid SRT or WebVTT: {str(error)[:200]}. Plain text goes in a .txt."
        ) from None
    if not runs_of(transcript.text):
        raise BadInputError(f"{name} holds no words.")
    return transcript


def _decoded(path: Path, encoding: str) -> str:
    advice = "Save it as plain text in UTF-8, or name its encoding, as in --encoding cp1252 or --encoding utf-16."
    try:
        text = path.read_text(encoding=encoding)
    except (OSError, LookupError) as error:
        raise BadInputError(f"cannot read {path}: {error}") from None
    except UnicodeError as error:
        raise BadInputError(f"{path} is not {encoding} text ({error}). {advice}") from None
    if "\0" in text or "\x1b" in text or text.startswith("{\\rtf"):  # UTF-16, a terminal's colours, or rich text.
        raise BadInputError(f"{path} is not plain {encoding} text. {advice}")
    return text


def _of_srt(text: str) -> Transcript:
    cues = srt.parse(text)
    # The word joiner is what this command puts into the subtitles that it writes.
    contents = (html.unescape(FORMATTING.sub("", cue.content)).replace("\N{WORD JOINER}", "") for cue in cues)
    return Transcript("\n".join(contents), [])


def _of_webvtt(source: str) -> Transcript:
    cues = webvtt.from_string(source)
    if len(cues) < source.count("-->"):  # Some were passed over. Always being strict would refuse Teams' 0:0:1.5.
        webvtt.from_string(source, strict=True)
    lines = [line for cue in cues for line in cue.lines]
    is_rolling = bool(_WORD_TIME.search(source)) and "<c>" in source  # YouTube repeats each line in the next cues.
    text, turns, voice, previous = "", [], None, None
    for line in lines:
        words = html.unescape(webvtt.Caption(text=[line]).text).strip()
        if (named := _VOICE.search(line)) and named[1] != voice:
            voice = named[1]
            turns.append(len(text))
        if words and not (is_rolling and words == previous and not _WORD_TIME.search(line)):
            text, previous = f"{text}{words}\n", words
    return Transcript(text, turns)


def read_audio(path: Path, rate: int) -> NDArray[np.float32]:
    """Decode all of a file's first audio stream, whatever its header says of its length. Return [samples, channels]."""
    samples, layout, seconds = bytearray(), None, 0.0  # It grows in place. Joining parts would take twice the memory.
    try:
        # A playlist may name other files, but nothing on a network.
        with (
            path.open("rb") as file,
            av.open(file, "r", options={"protocol_whitelist": "file"}, metadata_errors="ignore") as container,
        ):
            origin = (container.start_time or 0) / av.time_base
            # Files that were joined may differ in these.
            for _, frames in itertools.groupby(_frames(container), lambda f: (f.rate, f.layout.name, f.format.name)):
                first = next(frames)
                layout = layout or first.layout
                resampler = av.AudioResampler("flt", layout, rate)
                for frame in itertools.chain([first], frames, [None]):
                    # A video's sound may start late, and a call's may have holes. Players put silence there.
                    hole = 0.0 if frame is None or frame.time is None else frame.time - origin - seconds
                    if _HOLE_SECONDS[0] < hole < _HOLE_SECONDS[1]:
                        samples += np.zeros((round(hole * rate), len(layout.channels)), np.float32).tobytes()
                        seconds += hole
                    seconds += frame.samples / frame.rate if frame else 0
                    samples += b"".join(part.to_ndarray().tobytes() for part in resampler.resample(frame))
    except (av.FFmpegError, OSError) as error:
        raise BadInputError(f"cannot read {path} as audio: {error.strerror}.") from None
    if layout is None or not samples:
        raise BadInputError(f"cannot read {path} as audio: it holds no sound.")
    return np.frombuffer(samples, np.float32).reshape(-1, len(layout.channels))


def _frames(container: Any) -> Iterator[Any]:
    """Pass over what is not audio, as players do, such as the tags between two MP3 files that were joined."""
    for packet in container.demux(audio=0) if container.streams.audio else ():
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            continue


def is_fit_for_loaders(path: Path, seconds: float) -> bool:
    """Tell whether a training loader can cut segments from the file itself. Those of NeMo take only one channel."""
    try:
        info = soundfile.info(path)
    except (soundfile.SoundFileError, TypeError):  # TypeError: it has no header.
        return False
    is_exact = path.suffix.lower() in (".wav", ".flac") and info.subtype.startswith(("PCM", "FLOAT"))
    return bool(is_exact and info.channels == 1 and abs(info.duration - seconds) < 0.002)
