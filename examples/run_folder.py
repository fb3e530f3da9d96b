"""The folder that a training run writes to. No run overwrites another's model unasked."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import filelock
import torch
from speech_data import DataError

MODELS = ("model.pt", "model", "adapter")  # The names under which the examples save one.


def add_output_options(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("--output", type=Path, default=Path(default), help="default: %(default)s")
    parser.add_argument("--overwrite", action="store_true", help="replace the model that --output already holds")


def run_in_folder(main: Callable[[argparse.Namespace], None], args: argparse.Namespace) -> None:
    """Call ``main`` once ``args.output`` is this run's own. A fault in the user's files becomes a message."""
    writes = os.environ.get("RANK", "0") == "0" or not torch.distributed.is_torchelastic_launched()
    with _claim(args.output, args.overwrite) if writes else nullcontext():
        try:
            main(args)
        except DataError as error:
            sys.exit(f"error: {error}")


@contextmanager
def _claim(folder: Path, overwrite: bool) -> Iterator[None]:
    """Keep the folder for this run alone. Exit if another run is using it, or has left a model in it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / ".lock").acquire(blocking=False)  # It ends with the process, at the latest.
    except filelock.Timeout:
        sys.exit(f"error: another run is writing to {folder}. Give this one its own --output.")
    except OSError as error:
        sys.exit(f"error: cannot write to the folder {folder}: {error.strerror}. Choose another --output.")
    with lock:
        for name in MODELS:
            if (folder / name).exists() and not overwrite:
                sys.exit(f"error: {folder / name} already exists. Choose another --output, or pass --overwrite.")
        yield
