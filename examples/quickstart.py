"""Compute the transducer loss and its gradient: on the GPU through CuPy if there is one, else on the CPU.

    python examples/quickstart.py                       # a made-up batch
    python examples/quickstart.py batch.npz --blank 0   # your own, saved with numpy.savez

The file holds targets [B, U], logit_lengths [B] and target_lengths [B], with either logits [B, T, U + 1, V],
or the joiner's inputs: encoder_out [B, T, H], predictor_out [B, U + 1, H], weight [V, H] and, optionally, bias [V].
It may also hold blank, activation and the loss's other options. Arrays that are not used are listed.
"""

from __future__ import annotations

import argparse
import difflib
import sys
import time
import zipfile
import zlib
from inspect import signature
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

import cupy_rnnt

TRANSCRIPTS = ["targets", "logit_lengths", "target_lengths"]
JOINER = ["encoder_out", "predictor_out", "weight"]
DEFAULTS = {"blank": 0, "activation": "tanh"}


def array_library() -> tuple[ModuleType, str]:
    """Return CuPy if it can reach a GPU, else NumPy, with a description of the device."""
    try:
        import cupy

        return cupy, f"GPU ({cupy.cuda.runtime.getDeviceProperties(0)['name'].decode()}), with CuPy"
    except (ImportError, RuntimeError):
        return np, "CPU, with NumPy (no usable GPU; python -m cupy_rnnt says why)"


def made_up_batch() -> dict[str, Any]:
    rng = np.random.default_rng(0)
    return {
        "logits": rng.standard_normal((4, 150, 41, 500), dtype=np.float32),
        "targets": rng.integers(1, 500, (4, 40)),
        "logit_lengths": np.array([150, 132, 101, 64]),
        "target_lengths": np.array([40, 31, 27, 12]),
    }


def read_batch(path: Path) -> dict[str, Any]:
    with np.lib.npyio.NpzFile(path) as saved:
        fused = "logits" not in saved and any(name in saved for name in JOINER)
        known = {*signature(cupy_rnnt.joint_rnnt_loss if fused else cupy_rnnt.rnnt_loss).parameters} - {"reduction"}
        if missing := [name for name in [*(JOINER if fused else ["logits"]), *TRANSCRIPTS] if name not in saved]:
            raise ValueError(f"it lacks {', '.join(missing)}; it has {', '.join(saved) or 'nothing'}. See --help.")
        for name in sorted({*saved} - known):
            if meant := difflib.get_close_matches(name.lower(), known - {*saved}, 1, cutoff=0.7):
                raise ValueError(f"it has {name}, and no {meant[0]}. Rename {name}, or leave it out.")
            print(f"Not used: {name}")
        return {name: read_array(saved, name) for name in known & {*saved}}


def read_array(saved: Any, name: str) -> Any:
    try:
        array = saved[name]
    except ValueError:
        raise ValueError(f"cannot read {name}. Save one padded array, or leave it out if it is None.") from None
    if array.dtype == "V2":  # NumPy saves bfloat16 as two bytes with no type. They are the upper half of a float32.
        array = (array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return array.item() if array.ndim == 0 else array


def with_flags(batch: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """The loss's arguments. The command line may repeat what the file says, but not contradict it."""
    for name in ["blank"] if "logits" in batch else DEFAULTS:
        if flags[name] is not None and not np.array_equal(batch.setdefault(name, flags[name]), flags[name]):
            raise ValueError(f"its {name} is {batch[name]}, but --{name} is {flags[name]}. Give only one.")
        batch.setdefault(name, DEFAULTS[name])
    return batch


def losses_and_gradients(batch: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if "logits" in batch:
        losses, grad = cupy_rnnt.rnnt_loss_and_grad(**batch, reduction="none")
        return losses, {"logits": grad}
    losses, grads = cupy_rnnt.joint_rnnt_loss_and_grad(**{"bias": None, **batch}, reduction="none")
    return losses, {name: grad for name, grad in zip([*JOINER, "bias"], grads, strict=True) if grad is not None}


def report(batch: dict[str, Any]) -> None:
    xp, device = array_library()
    batch = {name: xp.asarray(value) if isinstance(value, np.ndarray) else value for name, value in batch.items()}
    for _ in range(2):  # On a GPU the first call also compiles the kernels, so the second is the one to time.
        start = time.perf_counter()
        losses, gradients = losses_and_gradients(batch)
        losses = losses.tolist()  # This waits for the GPU.
        seconds = time.perf_counter() - start

    print(f"Device: {device}")
    print(f"Blank: class {batch['blank']}" + ("" if "logits" in batch else f"; joiner: {batch['activation']}"))
    print("utterance  frames  labels        loss")
    rows = zip(batch["logit_lengths"].tolist(), batch["target_lengths"].tolist(), losses, strict=True)
    for b, (frames, labels, loss) in enumerate(rows):
        print(f"{b:9}  {frames:6}  {labels:6}  {loss:10.5f}")
    for name, gradient in gradients.items():
        norm = float((gradient.astype("float64") ** 2).sum()) ** 0.5
        print(f"Gradient of {name}: {gradient.dtype} {list(gradient.shape)}, norm {norm:.4g}")
    print(f"Loss and gradient took {seconds * 1000:.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", nargs="?", type=Path, help="an .npz file; default: a made-up batch")
    parser.add_argument("--blank", type=int, help="the blank's class, or -1 for the last; default: 0")
    parser.add_argument("--activation", help="the joiner's, such as relu; default: tanh")
    args = parser.parse_args()
    try:
        report(with_flags(read_batch(args.file) if args.file else made_up_batch(), vars(args)))
    except (zipfile.BadZipFile, zlib.error):
        sys.exit(f"error: {args.file}: this is not a whole .npz file. Write one with numpy.savez; see --help.")
    except (OSError, TypeError, ValueError) as error:
        sys.exit(f"error: {args.file or 'the made-up batch'}: {getattr(error, 'strerror', None) or error}")


if __name__ == "__main__":
    main()
