"""``python -m cupy_rnnt``: describe the installation, and check every kernel on each device."""

from __future__ import annotations

import argparse
import importlib.util
import platform
import sys
from collections.abc import Iterator

import numpy as np

import cupy_rnnt
from cupy_rnnt._core.interfaces import HostArray
from cupy_rnnt._cuda import driver
from cupy_rnnt._self_check import Call, Compute, faults, parts_of, with_arrays


def _with_cupy(gpu: int) -> Compute:
    def compute(call: Call) -> list[HostArray]:
        cupy = driver.cupy()
        with cupy.cuda.Device(gpu):
            return list(map(cupy.asnumpy, with_arrays(call, cupy.asarray)))

    return compute


def _with_torch(device: str) -> Compute:
    def compute(call: Call) -> list[HostArray]:
        import torch

        import cupy_rnnt.torch

        floats = [torch.tensor(array, device=device, requires_grad=call.is_loss) for array in call.floats]
        function = getattr(cupy_rnnt.torch, call.function)
        results = parts_of(function(*floats, *call.transcripts, blank=0, **call.options))
        if call.is_loss:
            results += torch.autograd.grad(results[0], floats, torch.tensor(call.upstream, device=device))
        return [result.numpy(force=True) for result in results]

    return compute


def _backends() -> Iterator[tuple[str, Compute]]:
    """Print what is installed, and yield each backend that is there to be checked."""
    yield "NumPy", with_arrays
    if importlib.util.find_spec("torch") is None:
        print("PyTorch: not installed")
    else:
        try:
            import torch
        except Exception as error:
            print(f"PyTorch: installed, but it fails to import: {error}")
        else:
            print(f"PyTorch {torch.__version__}, CUDA {torch.version.cuda or 'not built in'}")
            for device in ["cpu", *(f"cuda:{gpu}" for gpu in range(torch.cuda.device_count()))]:
                yield f"PyTorch on {device}", _with_torch(device)
    print(f"Kernel cache: {driver.cache_folder()}")
    try:
        cupy = driver.cupy()
        print(f"CuPy {cupy.__version__}")
        cards = [cupy.cuda.runtime.getDeviceProperties(gpu) for gpu in range(cupy.cuda.runtime.getDeviceCount())]
    except Exception as error:
        print(f"No usable GPU. {driver.explain(error.__cause__ or error)}")
        return
    for gpu, card in enumerate(cards):
        print(f"GPU {gpu}: {card['name'].decode()}, compute capability {card['major']}.{card['minor']}")
        yield f"CuPy on GPU {gpu}", _with_cupy(gpu)


def main() -> int:
    argparse.ArgumentParser(prog="python -m cupy_rnnt", description=__doc__).parse_args()
    print(f"cupy_rnnt {cupy_rnnt.__version__}, Python {platform.python_version()}, NumPy {np.__version__}")
    failed = False
    for name, compute in _backends():
        found = faults(compute)
        print(f"  {name}: " + ("\n    ".join(["FAILED", *found]) if found else "ok"), flush=True)
        failed |= bool(found)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
