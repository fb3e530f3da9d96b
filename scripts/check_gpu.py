"""Run the GPU tests, compute-sanitizer and the benchmark within ten minutes, and write check.json beside their logs.

Any other argument, such as --lengths CSV or --suite joint, goes to the benchmark.
Where the checkout has no .git, name its commit in CUPY_RNNT_COMMIT.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from cupy_rnnt._cuda.kernels import KERNELS  # noqa: E402

PARTS = ("tests", "memcheck", "racecheck", "benchmark")
SECONDS = 560  # For everything. The first three parts run side by side, and the benchmark then has the GPU to itself.
SHARE_BEFORE_BENCHMARK = 0.45
GRACE_SECONDS = 10
TESTS = (
    "tests/backends/test_gpu.py",
    "tests/backends/test_kernels.py",
    "tests/backends/test_self_check.py",
    "tests/losses",
    "tests/front_ends",
    "tests/drop_ins",
)
# Each kernel on both sides of every size at which it changes course, less the repeats in other types and tunings.
SANITIZED = (
    "tests/backends/test_kernels.py",
    "tests/losses/test_joint_dropout.py::test_every_type_and_width_uses_that_mask",
    "tests/losses/test_screen.py::test_any_topology_options_mask_and_dropout",
    "tests/losses/test_timestamps.py::test_ctc_matches_enumeration",
    "tests/backends/test_self_check.py::test_every_kernel_agrees_with_numpy",
)
SANITIZED_CHOICE = (
    "not (float64 or (float16 and not bfloat16) or misalignment or tuner or same_bits or just_overflow_a_block)"
)
SUITES = ("joint", "host", "loss", "ctc", "variants", "memory", "growth")  # A run that is cut short loses the last.


class Part(NamedTuple):
    name: str
    command: list[str]
    environment: dict[str, str]
    findings: Path  # The JSON that the command writes.


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("bash scripts/check_gpu.sh", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("output", type=Path, help="the folder for check.json and the logs")
    add("--parts", nargs="+", choices=PARTS, default=PARTS, help="default: all")
    add("--seconds", type=float, default=SECONDS, help="for all the parts together; default: %(default)s")
    add("-k", dest="choice", metavar="EXPRESSION", help="keep only the tests that this selects, as in pytest")
    add("--rehearse", action="store_true", help="without a GPU: on the emulator, unsanitized, with tiny benchmarks")
    options, rest = parser.parse_known_args()
    options.benchmark, options.output = rest, options.output.resolve()
    options.cards = _output_of("nvidia-smi", "--query-gpu=name,compute_cap,memory.total,driver_version", "--format=csv")
    if not options.cards and not options.rehearse:
        parser.error("nvidia-smi finds no GPU. Pass --rehearse to try this script without one.")
    try:
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the folder {options.output}: {error.strerror}")
    return options


def _output_of(*command: str) -> list[str]:
    try:
        return subprocess.run(
            command, cwd=ROOT, capture_output=True, text=True, check=True, timeout=20
        ).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []


def _setting(options: argparse.Namespace) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in importlib.metadata.distributions():
        if re.match(r"numpy$|torch(audio)?$|cupy(-|$)|nvidia-(cublas|cuda-nvrtc)", package.name or ""):
            versions.setdefault(package.name, package.version)
    versions["compute-sanitizer"] = " ".join(_output_of("compute-sanitizer", "--version")[-1:]) or None
    commit = os.environ.get("CUPY_RNNT_COMMIT") or "".join(_output_of("git", "describe", "--always", "--dirty"))
    fields = ("name", "compute_capability", "memory", "driver")
    cards = [dict(zip(fields, line.split(", "), strict=False)) for line in options.cards[1:]]
    return {"rehearsal": options.rehearse, "cards": cards, "versions": versions, "commit": commit or None}


def _pytest(name: str, options: argparse.Namespace, scratch: Path) -> Part:
    sanitizing, findings = name != "tests", scratch / f"{name}.json"
    backends = ("emulator", "torch-emulator") if options.rehearse else ("cupy", "torch-cuda")
    workers = min(os.cpu_count() or 1, 16) * (3 if sanitizing else 10) // 16
    choices = [choice for choice in (options.choice, SANITIZED_CHOICE * sanitizing) if choice]
    command = [sys.executable, "-m", "pytest", "-p", "gpu_tests", f"--findings={findings}", "-p", "no:cacheprovider"]
    command += ["-q", "--tb=short", "--durations=10", "--continue-on-collection-errors", "--ignore-glob=*tensorflow*"]
    command += ["-k", " and ".join(f"({choice})" for choice in choices), *(SANITIZED if sanitizing else TESTS)]
    command += ["-n", str(workers), "--dist=worksteal"] * (workers > 1)
    environment = {"CUPY_RNNT_TEST_BACKENDS": ",".join(backends), "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    environment["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    if sanitizing and not options.rehearse:
        # Libraries probe the driver with calls that fail, and the races inside cuBLAS are not ours to judge.
        tool = ["compute-sanitizer", f"--tool={name}", "--error-exitcode=1", "--report-api-errors=no"]
        tool += ["--target-processes=all", "--print-limit=20"]
        tool += ["--padding=64"] if name == "memcheck" else [f"--kernel-name=kne={kernel}" for kernel in KERNELS]
        command = [*tool, *command, "--no-memory-pool"]
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    return Part(name, command, environment, findings)


def _benchmark(options: argparse.Namespace) -> Part:
    folder = options.output / "benchmark"
    command = [sys.executable, "-m", "benchmarks", "--suite", *SUITES, "--output", str(folder)]
    command += ["--device", "cpu", "--quick"] if options.rehearse else ["--device", "cuda"]
    return Part("benchmark", command + options.benchmark, {}, folder / "results.json")


def _finish(process: subprocess.Popen[bytes], seconds: float) -> str:
    """An interrupt comes first, so that pytest still says what has failed."""
    try:
        return "failed" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        return "timed out"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _run(part: Part, options: argparse.Namespace, seconds: float) -> dict[str, Any]:
    log, start = options.output / f"{part.name}.log", time.monotonic()
    part.findings.unlink(missing_ok=True)
    with log.open("w") as file:
        try:
            process = subprocess.Popen(
                part.command,
                cwd=Path.cwd() if part.name == "benchmark" else ROOT,  # The paths among its arguments are the user's.
                env=os.environ | part.environment,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        except OSError as error:
            outcome = "failed"
            print(f"Could not start: {error}", file=file)
        else:
            outcome = _finish(process, seconds)
    result: dict[str, Any] = {"outcome": outcome, "seconds": round(time.monotonic() - start, 1), "log": log.name}
    with contextlib.suppress(OSError, ValueError):  # A part that was cut short may have left nothing.
        result |= json.loads(part.findings.read_text())
    lines = log.read_text(errors="replace").splitlines()
    if part.name != "benchmark":
        result["sanitizer"] = [line.strip("= ") for line in lines if re.match("=+ (ERROR|RACECHECK) SUMMARY", line)]
        result["kernels_not_launched"] = [kernel for kernel in KERNELS if kernel not in result.get("launches", ())]
        if outcome == "passed" and result["kernels_not_launched"] and not options.choice:
            result["outcome"] = f"missed the kernels {', '.join(result['kernels_not_launched'])}"
    print(
        f"{part.name}: {result['outcome']} after {result['seconds']:.0f} s",
        *lines[-(1 if outcome == "passed" else 15) :],
        sep="\n    ",
        flush=True,
    )
    return result


def main() -> int:
    options, start = _parse(), time.monotonic()
    report = _setting(options) | {"parts": {name: {"outcome": "not finished"} for name in options.parts}}

    def record(name: str, result: dict[str, Any]) -> None:
        report["parts"][name] = result
        (options.output / "check.json").write_text(json.dumps(report, indent=1))

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(len(PARTS)) as pool:
        os.environ.setdefault("CUPY_CACHE_DIR", f"{scratch}/kernels")  # Each kernel is compiled once for all parts.
        paths = (ROOT, ROOT / "scripts", os.environ.get("PYTHONPATH"))
        os.environ.update(PYTHONPATH=os.pathsep.join(map(str, filter(None, paths))), PYTHONUNBUFFERED="1")
        seconds = options.seconds * (SHARE_BEFORE_BENCHMARK if "benchmark" in options.parts else 1)
        parts = [_pytest(name, options, Path(scratch)) for name in report["parts"] if name != "benchmark"]
        running = {pool.submit(_run, part, options, seconds): part.name for part in parts}
        for finished in as_completed(running):
            record(running[finished], finished.result())
        if "benchmark" in options.parts:
            record("benchmark", _run(_benchmark(options), options, options.seconds - (time.monotonic() - start)))
    print(f"Wrote {options.output / 'check.json'}")
    return int(any(part["outcome"] != "passed" for part in report["parts"].values()))


if __name__ == "__main__":
    sys.exit(main())
