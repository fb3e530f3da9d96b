"""The output folder: each recording's files, and the record that says whether they are done.

A record is ``.done/NAME.json``. It first claims the name for one recording. Only when all the files are written does
it get what they were made from, and their sizes.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cupy_rnnt.toolkits._aligner.jobs import MONO_SUFFIX, BadInputError

_RECORDS = ".done"
SUFFIXES = (".ctm", ".srt", ".jsonl", ".rejected.jsonl", MONO_SUFFIX)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()


def stamp(path: Path) -> list[int]:
    """Return what changes when a file does."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def write_whole(path: Path, content: bytes) -> None:
    """Write a file so that it is never seen in part."""
    partial = path.with_name(f".{os.getpid()}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def claim_joint_manifest(folder: Path, inputs: set[Path]) -> Path:
    """Return the path for all recordings' segments, unless a file of the user's is there."""
    path, claim = folder / "manifest.json", folder / _RECORDS / "manifest"  # No recording's own file ends in .json.
    if path.resolve() in inputs or (path.exists() and not claim.exists()):
        raise _refusal(path)
    claim.parent.mkdir(exist_ok=True)
    claim.touch()
    return path


def _refusal(path: Path) -> BadInputError:
    return BadInputError(f"the results would overwrite {path}. Choose another --output.")


class Results:
    """One recording's files. They are named by its stem, and a tag is added if another recording has that name."""

    def __init__(self, folder: Path, audio: Path) -> None:
        self._folder, self._audio = folder, audio
        self._owner = str(audio.parent.resolve() / audio.name)
        self.name = audio.stem
        if self.name.lower().endswith(".rejected") or self._record().get("audio", self._owner) != self._owner:
            self.name += f"-{digest(self._owner)[:8]}"

    def path(self, suffix: str) -> Path:
        return self._folder / f"{self.name}{suffix}"

    def is_done(self, source: str) -> bool:
        """Tell whether the files are whole, and were made from this source."""
        record = self._record()
        return record.get("source") == source and record.get("sizes") == self._sizes()

    def refuse_to_overwrite(self, inputs: set[Path]) -> None:
        """Raise if the files would replace an input, or a file of the user's beside the audio."""
        is_users = not self._record() and self._folder.samefile(self._audio.parent)
        for path in map(self.path, SUFFIXES):
            if path.resolve() in inputs or (is_users and path.exists()):
                raise _refusal(path)

    def write(self, contents: Mapping[str, bytes], source: str) -> None:
        self._write_record()
        for suffix, content in contents.items():
            write_whole(self.path(suffix), content)
        self._write_record(source=source, sizes=self._sizes())

    def _sizes(self) -> dict[str, int]:
        return {suffix: self.path(suffix).stat().st_size for suffix in SUFFIXES if self.path(suffix).exists()}

    def _record_path(self) -> Path:
        return self._folder / _RECORDS / f"{self.name}.json"

    def _record(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._record_path().read_bytes()))
        except (FileNotFoundError, ValueError):
            return {}

    def _write_record(self, **facts: object) -> None:
        self._record_path().parent.mkdir(exist_ok=True)
        write_whole(self._record_path(), json.dumps({"audio": self._owner, **facts}).encode())
