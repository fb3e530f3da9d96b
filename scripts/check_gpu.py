"""Prove, test, sanitize and time the GPU code within ten minutes, and write check.json beside the logs.

The part "first" takes under two minutes: it runs every kernel through each front end, and times the fused step.
The part "toolkits" runs what users call: Parakeet's joiner in each type, fuse under Trainer with LoRA, and align.
The part "model" times a whole training step of a model of Parakeet's size. Both fail if a library is missing.
Any other argument, such as --lengths CSV, --suite joint or --peer MODULE:FUNCTION, goes to the benchmark.
Where the checkout has no .git, name its commit in CUPY_RNNT_COMMIT.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import importlib.util
import itertools
import json
import os
import platform
import re
import shutil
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

from benchmarks.recorded import UNREADABLE, recorded_case  # noqa: E402
from cupy_rnnt._cuda.kernels import KERNELS  # noqa: E402

KERNEL_PARTS = ("tests", "memcheck", "racecheck")  # Each must launch every kernel.
TESTING_PARTS = (*KERNEL_PARTS, "toolkits")  # These run side by side. What is timed has the GPU to itself.
PARTS = ("first", *TESTING_PARTS, "model", "benchmark")
FRONT_ENDS = ("cupy", "torch", "tensorflow")
SECONDS = 560  # For everything.
# How the stages that are chosen divide that. A stage also gets what those before it have left.
SHARES = {"first": 0.2, "testing": 0.36, "model": 0.16, "benchmark": 0.28}
PROOFS_SHARE = 0.6  # Of the first part's time. The headline has all that they leave.
NOT_FOR_CUDA = "not built for CUDA"
HEADLINE_ROWS, REHEARSED_ROWS = "Flash", "V=500"  # Of the suite joint. The former exist only on a GPU.
GRACE_SECONDS = 10
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
REPORTED_PACKAGES = r"numpy$|torch(audio)?$|cupy(-|$)|tensorflow|keras$|transformers$|peft$|nvidia-(cublas|cuda-nvrtc)"
TESTS = (
    "tests/backends/test_gpu.py",
    "tests/backends/test_groups.py",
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
    "tests/losses/test_ctc_paths.py::test_ties_repeats_forbidden_classes_and_tight_fits",
    "tests/losses/test_ctc_paths.py::test_paths_match_torchaudios_forced_align",
    "tests/backends/test_self_check.py::test_every_kernel_agrees_with_numpy",
)
SANITIZED_CHOICE = (
    "not (float64 or (float16 and not bfloat16) or misalignment or tuner or same_bits or just_overflow_a_block)"
)
SUITES = ("joint", "host", "loss", "ctc", "align", "variants", "memory", "growth")  # A short run loses the last.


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
    add("--front-ends", nargs="+", choices=FRONT_ENDS, help="for the first part; default: all that are installed")
    add("--tensorflow-python", metavar="PATH", help="the Python that has TensorFlow and CuPy, if it is another")
    add("--toolkits-python", metavar="PATH", help="the Python that has transformers, peft and CuPy, if it is another")
    add("--parakeet", type=Path, metavar="NPZ", help="Parakeet TDT 0.6B v3's real joiner, for the part toolkits")
    add("--seconds", type=float, help=f"for all the parts together; default: {SECONDS}, or a fifth for first alone")
    add("-k", dest="choice", metavar="EXPRESSION", help="keep only the tests that this selects, as in pytest")
    add("--rehearse", action="store_true", help="without a GPU: on the emulator, unsanitized, with tiny benchmarks")
    options, rest = parser.parse_known_args()
    options.benchmark, options.output = rest, options.output.resolve()
    # The tests run in another folder. A link is not followed, since it may be what makes a virtual environment.
    python = options.toolkits_python or sys.executable
    options.toolkits_python = os.path.abspath(shutil.which(python) or python)
    options.seconds = options.seconds or SECONDS * (SHARES["first"] if options.parts == ["first"] else 1)
    installed = [name for name in FRONT_ENDS if name == "cupy" or importlib.util.find_spec(name)]
    options.front_ends = options.front_ends or [
        *dict.fromkeys(installed + ["tensorflow"] * bool(options.tensorflow_python))
    ]
    if options.parakeet:
        try:
            recorded_case(options.parakeet, "relu", range(5), blank=8192, without=(), classes=None)
        except UNREADABLE as error:
            parser.error(f"--parakeet {options.parakeet} is not an .npz of that model's joiner: {error}")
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
        if re.match(REPORTED_PACKAGES, package.name or ""):
            versions.setdefault(package.name, package.version)
    versions["compute-sanitizer"] = " ".join(_output_of("compute-sanitizer", "--version")[-1:]) or None
    commit = os.environ.get("CUPY_RNNT_COMMIT") or "".join(_output_of("git", "describe", "--always", "--dirty"))
    fields = ("name", "compute_capability", "memory", "driver")
    cards = [dict(zip(fields, line.split(", "), strict=False)) for line in options.cards[1:]]
    return {"rehearsal": options.rehearse, "cards": cards, "versions": versions, "commit": commit or None}


def _pytest(python: str, findings: Path, sixteenths: int, *choices: str | None) -> list[str]:
    """The command, with this share of the cores, for the tests that all the choices select."""
    workers = min(os.cpu_count() or 1, 16) * sixteenths // 16
    command = [python, "-m", "pytest", "-p", "gpu_tests", f"--findings={findings}", "-p", "no:cacheprovider"]
    command += ["-q", "--tb=short", "--durations=10", "--continue-on-collection-errors", "--ignore-glob=*tensorflow*"]
    command += ["-k", " and ".join(f"({choice})" for choice in choices if choice)]
    return command + ["-n", str(workers), "--dist=worksteal"] * (workers > 1)


def _kernel_tests(name: str, options: argparse.Namespace, scratch: Path) -> Part:
    sanitizing, findings = name != "tests", scratch / f"{name}.json"
    backends = ("emulator", "torch-emulator") if options.rehearse else ("cupy", "torch-cuda")
    if sanitizing:
        command = [*_pytest(sys.executable, findings, 3, options.choice, SANITIZED_CHOICE), *SANITIZED]
    else:
        command = [*_pytest(sys.executable, findings, 10, options.choice), *TESTS]
    environment = ONE_THREAD | {"CUPY_RNNT_TEST_BACKENDS": ",".join(backends), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    if sanitizing and not options.rehearse:
        # Libraries probe the driver with calls that fail, and the races inside cuBLAS are not ours to judge.
        tool = ["compute-sanitizer", f"--tool={name}", "--error-exitcode=1", "--report-api-errors=no"]
        tool += ["--target-processes=all", "--print-limit=20"]
        tool += ["--padding=64"] if name == "memcheck" else [f"--kernel-name=kne={kernel}" for kernel in KERNELS]
        command = [*tool, *command, "--no-memory-pool"]
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    return Part(name, command, environment, findings)


def _toolkit_tests(options: argparse.Namespace, scratch: Path) -> Part:
    findings = scratch / "toolkits.json"
    command = [*_pytest(options.toolkits_python, findings, 3, options.choice), "--toolkits", "tests/toolkits"]
    environment = ONE_THREAD | {
        "CUPY_RNNT_TEST_DEVICE": "cpu" if options.rehearse else "cuda",
        "CUPY_RNNT_TEST_JOINER": str(options.parakeet.resolve()) if options.parakeet else "",
        # With several GPUs in sight, Trainer would multiply the batch.
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0],
    }
    return Part("toolkits", command + ["--emulate"] * options.rehearse, environment, findings)


def _proof(front_end: str, options: argparse.Namespace, scratch: Path) -> Part:
    python = (front_end == "tensorflow" and options.tensorflow_python) or sys.executable
    findings = scratch / f"{front_end}.json"
    command = [python, str(ROOT / "scripts" / "gpu_proof.py"), front_end, str(findings)]
    # TensorFlow would take all the memory from the other two.
    environment = ONE_THREAD | {"TF_FORCE_GPU_ALLOW_GROWTH": "true"}
    return Part(front_end, command + ["--rehearse"] * options.rehearse, environment, findings)


def _benchmark(name: str, options: argparse.Namespace, *arguments: str, python: str = sys.executable) -> Part:
    folder = options.output / name
    command = [python, "-m", "benchmarks", "--output", str(folder)]
    command += ["--device", "cpu", "--quick"] if options.rehearse else ["--device", "cuda"]
    return Part(name, [*command, *arguments], {}, folder / "results.json")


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
                cwd=ROOT if part.name in TESTING_PARTS else Path.cwd(),  # The paths among its arguments are the user's.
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
    if part.name in KERNEL_PARTS:
        result["sanitizer"] = [line.strip("= ") for line in lines if re.match("=+ (ERROR|RACECHECK) SUMMARY", line)]
        result["kernels_not_launched"] = [kernel for kernel in KERNELS if kernel not in result.get("launches", ())]
        if outcome == "passed" and result["kernels_not_launched"] and not options.choice:
            result["outcome"] = f"missed the kernels {', '.join(result['kernels_not_launched'])}"
    print(
        f"{part.name}: {result['outcome']} after {result['seconds']:.0f} s",
        *lines[-(1 if outcome == "passed" and part.name not in ("headline", "model") else 15) :],
        sep="\n    ",
        flush=True,
    )
    return result


def _plan(options: argparse.Namespace, scratch: Path) -> list[tuple[list[Part], float]]:
    """Groups of parts that run side by side, each with the second by which it must have ended."""
    chosen = {"testing" if name in TESTING_PARTS else name for name in options.parts}
    shares = {stage: share for stage, share in SHARES.items() if stage in chosen}
    elapsed = dict(zip(shares, itertools.accumulate(shares.values()), strict=True))
    ends = {stage: options.seconds * share / sum(shares.values()) for stage, share in elapsed.items()}
    stages = []
    if "first" in chosen:
        stages.append(([_proof(name, options, scratch) for name in options.front_ends], PROOFS_SHARE * ends["first"]))
        rows = ["--suite", "joint", "--only", REHEARSED_ROWS if options.rehearse else HEADLINE_ROWS]
        rows += [] if any(argument.startswith("--peer") for argument in options.benchmark) else ["--no-peers"]
        if importlib.util.find_spec("torch"):  # The benchmark runs on it.
            stages.append(([_benchmark("headline", options, *options.benchmark, *rows)], ends["first"]))
    if "testing" in chosen:
        testing = [_kernel_tests(name, options, scratch) for name in options.parts if name in KERNEL_PARTS]
        testing += [_toolkit_tests(options, scratch)] * ("toolkits" in options.parts)
        stages.append((testing, ends["testing"]))
    if "model" in chosen:
        stages.append(
            ([_benchmark("model", options, "--suite", "model", python=options.toolkits_python)], ends["model"])
        )
    if "benchmark" in chosen:
        stages.append(([_benchmark("benchmark", options, "--suite", *SUITES, *options.benchmark)], options.seconds))
    return stages


def main() -> int:
    options, start = _parse(), time.monotonic()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(len(PARTS)) as pool:
        os.environ.setdefault("CUPY_CACHE_DIR", f"{scratch}/kernels")  # Each kernel is compiled once for all parts.
        paths = (ROOT, ROOT / "scripts", ROOT / "tests", os.environ.get("PYTHONPATH"))
        os.environ.update(PYTHONPATH=os.pathsep.join(map(str, filter(None, paths))), PYTHONUNBUFFERED="1")
        stages = _plan(options, Path(scratch))
        results = {part.name: {"outcome": "not finished"} for parts, _ in stages for part in parts}
        report = _setting(options) | {"parts": results}
        for parts, deadline in stages:
            seconds = deadline - (time.monotonic() - start)
            running = {pool.submit(_run, part, options, seconds): part.name for part in parts}
            for finished in as_completed(running):
                results[running[finished]] = finished.result()
                (options.output / "check.json").write_text(json.dumps(report, indent=1))
    print(f"Wrote {options.output / 'check.json'}")
    return int(any(result["outcome"] not in ("passed", NOT_FOR_CUDA) for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
