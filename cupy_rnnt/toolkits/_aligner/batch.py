"""The command's work: each recording in turn, with one model."""

from __future__ import annotations

import argparse
import functools
import io
import json
import sys
from pathlib import Path
from typing import Any

import soundfile
import torch
from tqdm import tqdm

from cupy_rnnt.toolkits._aligner.align import align_words, progress_bars
from cupy_rnnt.toolkits._aligner.asides import turns_of
from cupy_rnnt.toolkits._aligner.jobs import MONO_SUFFIX, BadInputError, Job, is_many, jobs_of
from cupy_rnnt.toolkits._aligner.opening import load_model, opened
from cupy_rnnt.toolkits._aligner.reading import Transcript, is_fit_for_loaders, read_audio, read_text
from cupy_rnnt.toolkits._aligner.recording import Recording, read_recording
from cupy_rnnt.toolkits._aligner.results import Results, digest, stamp
from cupy_rnnt.toolkits._aligner.segments import entry_of, hear, segments_of
from cupy_rnnt.toolkits._aligner.timed_text import ctm, subtitles


def run(args: argparse.Namespace) -> None:
    """Align every recording that is not done. Exit with an error at the end if any has failed."""
    try:
        jobs = jobs_of(args.audio, args.transcript, args.language)
        args.output.mkdir(parents=True, exist_ok=True)
        batch = _Batch(args, [job for job in jobs if isinstance(job, Job)])
        if is_many(args.audio):
            batch.align_all(jobs)
        else:
            _say(batch.align(jobs[0]))
    except (BadInputError, OSError) as error:
        sys.exit(f"error: {error}")


def _say(line: str, file: Any = None) -> None:
    """Print above the progress bars, even a name that the terminal's encoding lacks."""
    file = file or sys.stdout
    encoding = getattr(file, "encoding", None) or "utf-8"
    tqdm.write(line.encode(encoding, "backslashreplace").decode(encoding), file)


class _Batch:
    def __init__(self, args: argparse.Namespace, jobs: list[Job]) -> None:
        self.args, self.manifests = args, list[str]()
        self.first_language: str | None = None  # Of a model that has an adapter for each.
        paths = [args.audio, *(job.audio for job in jobs), *(job.transcript for job in jobs)]
        self.inputs = {path.resolve() for path in paths if isinstance(path, Path)}
        model = Path(args.model)
        files = [path for path in (sorted(model.iterdir()) if model.is_dir() else [model]) if path.is_file()]
        code = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]  # It changes in an upgrade.
        self.settings = [digest(code), args.model, *map(stamp, files), args.min_score, args.keep_all]

    def align_all(self, jobs: list[Job | BadInputError]) -> None:
        joint = Results.of_run(self.args.output)
        joint.refuse_to_overwrite(self.inputs)
        for job in tqdm(jobs, "recordings", unit="recording"):
            try:
                _say(self.align(job))
            except BadInputError as error:
                _say(f"error: {error}", sys.stderr)
        joint.write({".json": "".join(self.manifests).encode()})
        done = len(self.manifests)
        _say(f"{done} of {len(jobs)} recordings are done. Their kept segments are together in {joint.path('.json')}")
        if failed := len(jobs) - done:
            raise BadInputError(f"{failed} of {len(jobs)} recordings could not be aligned. The causes are above.")

    def align(self, job: Job | BadInputError) -> str:
        """Write one recording's files, and return a line about them."""
        if isinstance(job, BadInputError):
            raise job
        try:
            results = Results.of_recording(self.args.output, job.audio)
            transcript = read_text(job.transcript, self.args.encoding)
            source = digest([self.settings, stamp(job.audio), transcript, job.language, self.args.output.resolve()])
            summary = "already done." if results.is_done(source) else self._write(job, transcript, results, source)
            lines = results.path(".jsonl").read_text(encoding="utf-8-sig").split("\n")  # It may have been edited.
        except OSError as error:
            raise BadInputError(f"{error.filename or job.audio}: {error.strerror or error}.") from None
        except BadInputError:
            raise
        except Exception as error:  # Whatever one recording does to a toolkit, the others go on.
            raise BadInputError(f"{job.audio}: {type(error).__name__}: {error}") from None
        self.manifests.append("".join(f"{line}\n" for line in lines if line.strip()))
        return f"{job.audio}: {summary} The files are {results.path('.*')}"

    @functools.cached_property
    def loaded(self) -> tuple[Any, Any]:
        """The model and its processor. Without them no recording can be aligned, so a failure ends the command."""
        try:
            module, processor = load_model(self.args.model)
        except ImportError as error:
            sys.exit(f"error: the model {self.args.model} needs its toolkit, transformers or NeMo. Install it: {error}")
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            sys.exit(f"error: cannot load the model {self.args.model}: {error}")
        return module.to("cuda" if torch.cuda.is_available() else "cpu"), processor

    def _write(self, job: Job, transcript: Transcript, results: Results, source: str) -> str:
        results.refuse_to_overwrite(self.inputs)
        (module, processor), keep_all = self.loaded, self.args.keep_all
        self._choose_adapter(job.language)
        with opened(module, processor, job.language) as model:
            recording = read_recording(read_audio(job.audio, model.sample_rate), model.sample_rate)
            bar = progress_bars(recording, leave=False)
            words = align_words(model, recording, transcript.text, bar)
            segments = segments_of(words, recording.seconds)
            heard = list(bar(hear(segments, model, recording), "checking", len(segments), unit="segment"))
        entries = [entry_of(*pair, self.args.min_score, keep_all) for pair in zip(segments, heard, strict=True)]

        contents = {} if is_fit_for_loaders(job.audio, recording.seconds) else {MONO_SUFFIX: _flac(recording)}
        audio = results.path(MONO_SUFFIX) if contents else job.audio
        shared = {"audio_filepath": str(audio.resolve())} | ({"lang": job.language} if job.language else {})
        kept = [shared | entry for entry in entries if "reason" not in entry]
        rejected = [shared | entry for entry in entries if "reason" in entry]
        turns = [*transcript.turns, *turns_of(transcript.text)]
        texts = {
            ".ctm": ctm(words, results.name),
            ".srt": subtitles(words, turns, recording.seconds, keep_all),
            ".jsonl": _json_lines(kept),
            ".rejected.jsonl": _json_lines(rejected),
        }
        results.write(contents | {suffix: text.encode() for suffix, text in texts.items()}, source)
        advice = " No segment was kept. Check that the audio, the transcript and the model's language belong together."
        return (
            f"{len(words)} words, of which {sum(not word.spoken for word in words)} seem never to be spoken. "
            f"{len(kept)} segments kept and {len(rejected)} rejected.{'' if kept else advice}"
        )

    def _choose_adapter(self, language: str | None) -> None:
        """Give MMS the weights and the vocabulary of a language, by default the one that it was saved with."""
        module, processor = self.loaded
        tokenizer = getattr(processor, "tokenizer", None)
        if tokenizer is not None and (current := getattr(tokenizer, "target_lang", None)):
            self.first_language = self.first_language or current
            if (language := language or self.first_language) != current:
                if language not in tokenizer.vocab:
                    raise ValueError(f"The model has no language {language!r}. Its codes are like {current!r}.")
                module.load_adapter(language)
                tokenizer.set_target_lang(language)


def _json_lines(entries: list[dict[str, Any]]) -> str:
    return "".join(json.dumps(entry, ensure_ascii=False) + "\n" for entry in entries)


def _flac(recording: Recording) -> bytes:
    file, rate = io.BytesIO(), recording.rate
    with soundfile.SoundFile(file, "w", rate, channels=1, format="FLAC") as flac:
        for start in range(0, len(recording.samples), rate):  # A second at a time, so that hours are never copied.
            flac.write(recording.mono(start, start + rate, rate).numpy().clip(-1, 1))
    return file.getvalue()
