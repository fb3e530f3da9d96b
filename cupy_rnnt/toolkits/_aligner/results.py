"""The output folder: the command's files, and the records that tell them from a user's.

A record in ``.done`` has the checksums of some files, so that no other content is ever overwritten. Only when all of
those files are written does it also get what they were made from.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from cupy_rnnt.toolkits._aligner.jobs import MONO_SUFFIX, RECORDS, BadInputError

_SUFFIXES = (".ctm", ".srt", ".jsonl", ".rejected.jsonl", MONO_SUFFIX)


def digest(value: object) -> str:
    return _checksum(json.dumps(value, default=str).encode())


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def stamp(path: Path) -> list[int]:
    """Return what changes when a file does."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def _write_whole(path: Path, content: bytes) -> None:
    """Write a file so that it is never seen in part, even after a power cut."""
    partial = path.with_name(f".{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _read(record: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(record.read_bytes()))
    except (FileNotFoundError, ValueError):
        return {}


class Results:
    """Files in the output folder that share a name and a record."""

    def __init__(self, folder: Path, name: str, suffixes: Iterable[str], record: str, audio: str | None) -> None:
        self.name, self._folder, self._suffixes = name, folder, suffixes
        self._record, self._audio = folder / RECORDS / record, audio

    @classmethod
    def of_recording(cls, folder: Path, audio: Path) -> Results:
        """Name a recording's files by its stem, with a tag if another recording has that name."""
        name, owner = audio.stem, str(audio.parent.resolve() / audio.name)
        if name.lower().endswith(".rejected") or _read(folder / RECORDS / f"{name}.json").get("audio", owner) != owner:
            name += f"-{digest(owner)[:8]}"
        return cls(folder, name, _SUFFIXES, f"{name}.json", owner)

    @classmethod
    def of_run(cls, folder: Path) -> Results:
        """Name the manifest of all recordings. No recording's own file ends in .json."""
        return cls(folder, "manifest", [".json"], "manifest", None)

    def path(self, suffix: str) -> Path:
        return self._folder / f"{self.name}{suffix}"

    def is_done(self, source: str) -> bool:
        """Tell whether the files were made from this source, and are all still there. They may have been edited."""
        record = _read(self._record)
        return record.get("source") == source and all(self.path(suffix).exists() for suffix in record["suffixes"])

    def refuse_to_overwrite(self, inputs: set[Path]) -> None:
        """Raise if a file is an input, or holds anything but what the command has written."""
        own = _read(self._record).get("checksums", [])
        for path in map(self.path, self._suffixes):
            if path.resolve() in inputs:
                raise BadInputError(f"the results would overwrite {path}, which is an input. Choose another --output.")
            if path.exists() and _checksum(path.read_bytes()) not in own:
                raise BadInputError(
                    f"the results would overwrite {path}, which is edited or was not written by this command. "
                    "Move it away, or choose another --output."
                )

    def write(self, contents: Mapping[str, bytes], source: str = "") -> None:
        self.refuse_to_overwrite(set())  # Aligning can take hours, in which a file may be edited.
        paths = {suffix: path for suffix in self._suffixes if (path := self.path(suffix)).exists()}
        old = {suffix: _checksum(path.read_bytes()) for suffix, path in paths.items()}
        new = old | {suffix: _checksum(content) for suffix, content in contents.items()}
        self._write_record(checksums=[*old.values(), *new.values()])
        for suffix, content in contents.items():
            _write_whole(self.path(suffix), content)
        self._write_record(checksums=list(new.values()), suffixes=list(contents), source=source)

    def _write_record(self, **facts: object) -> None:
        self._record.parent.mkdir(exist_ok=True)
        _write_whole(self._record, json.dumps({"audio": self._audio, **facts}).encode())
