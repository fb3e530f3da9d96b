"""Teach Parakeet a new vocabulary with three losses, and draw its word errors against time. It needs Linux.

    sudo apt-get install asterisk-core-sounds-en asterisk-core-sounds-en-g722
    python -m benchmarks.convergence

Each run is examples/finetune_parakeet.py with a frozen encoder, on one CPU thread, in a process of its own.
If the command is interrupted, it goes on from the last finished run.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import prompts

ROOT = Path(__file__).parents[1]
RECIPE = "--freeze-encoder --new-tokenizer 300 --seconds 6 --batch-size 4"
SEEDS = (0, 1, 2)

Point = dict[str, Any]  # A line of a run's progress.jsonl.
Runs = dict[str, list[list[Point]]]  # For each loss, each seed's points.


class Loss(NamedTuple):
    label: str
    colour: str | None  # None leaves it out of the picture.


LOSSES = {
    "fused": Loss("Fused loss", "#dd6b20"),
    "stored": Loss("Stored logits, transformers' loss", "#2b6cb0"),
    "pruned": Loss("Pruned loss", "#2f855a"),
    # It skips no cell and hardly rounds. So it shows how far rounding alone moves the run on stored logits.
    "float64": Loss("Float64", None),
}


def in_own_process(job: str, options: list[str]) -> None:
    one_thread = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = {**os.environ, **one_thread, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": path}
    command = [sys.executable, "-m", "benchmarks.convergence_run", job, *options]
    if subprocess.run(command, env=environment).returncode:
        sys.exit(f"error: this command failed: {' '.join(command)}")


def train_all(args: argparse.Namespace) -> Runs:
    training, held_out = args.output / "training.jsonl", args.output / "held_out.jsonl"
    for chosen, manifest in zip(prompts.split(prompts.read_prompts(args.root)), (training, held_out), strict=True):
        prompts.write_manifest(chosen, manifest)
    options = [*RECIPE.split(), f"--model={args.model}", f"--steps={args.steps}", f"--score-every={args.score_every}"]
    options += [f"--data={training}", f"--held-out-data={held_out}", f"--cache={args.output / 'encoder_cache'}"]

    settings, record = json.dumps([RECIPE, args.model, args.steps, args.score_every]), args.output / "settings.json"
    if record.exists() and record.read_text() != settings:
        sys.exit(f"error: {args.output} holds runs with other settings, {record.read_text()}. Choose another --output.")
    record.write_text(settings)

    folders = {(loss, seed): args.output / f"{loss}_{seed}" for seed in SEEDS for loss in LOSSES}
    unfinished = {run: folder for run, folder in folders.items() if not (folder / "weights.pt").exists()}
    if unfinished:
        in_own_process("encode", options)  # So that no run's time or memory includes the encoder's.
    for (loss, seed), folder in unfinished.items():
        print(f"{LOSSES[loss].label}, seed {seed}", flush=True)
        in_own_process(loss, [*options, f"--seed={seed}", f"--output={folder}"])
    return {loss: [read_progress(folders[loss, seed]) for seed in SEEDS] for loss in LOSSES}


def read_progress(folder: Path) -> list[Point]:
    return [json.loads(line) for line in (folder / "progress.jsonl").read_text(encoding="utf-8").splitlines()]


def error_rate(point: Point) -> float:
    return 100 * point["errors"] / point["words"]


def print_tables(runs: Runs, folder: Path) -> None:
    for seed, same_seed in zip(SEEDS, zip(*runs.values(), strict=True), strict=True):
        if len({points[-1]["first_weights_and_batches"] for points in same_seed}) > 1:
            sys.exit(f"error: the runs with seed {seed} differ in their first weights or batches. Delete {folder}.")

    def row(title: str, measure: Callable[[Point], float], digits: int, index: int = -1) -> None:
        """Print the mean over the seeds, and their range."""
        cells = []
        for seeds in runs.values():
            values = [measure(points[index]) for points in seeds]
            cells.append(f"{statistics.mean(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})")
        print("|", " | ".join([title, *cells]), "|")

    first = runs["fused"][0]
    print("| |", " | ".join(loss.label for loss in LOSSES.values()), "|\n|---|" + "---|" * len(LOSSES))
    for index, point in enumerate(first):
        row(f"Errors in {point['words']} words at step {point['step']}, %", error_rate, 1, index)
    for index, point in enumerate(first):
        row(f"Cells scored up to step {point['step']}, %", lambda point: 100 * point["share_scored"], 1, index)
    row("CPU seconds", lambda point: point["cpu_seconds"], 0)
    row("Peak memory, GiB", lambda point: point["peak_bytes"] / 2**30, 2)
    row("Of which training adds", lambda point: (point["peak_bytes"] - point["bytes_before"]) / 2**30, 2)


def print_distances(folder: Path) -> None:
    """Say how far each run's last weights lie from float64's, beside how far another seed's do."""
    import torch

    def distance(one: str, other: str) -> str:
        return f"{torch.dist(*(torch.load(folder / name / 'weights.pt') for name in (one, other))):.3g}"

    for loss in ("fused", "stored", "pruned"):
        print(f"Weights, {loss} against float64:", *(distance(f"{loss}_{seed}", f"float64_{seed}") for seed in SEEDS))
    print("Weights, seed against seed:", *(distance(f"float64_{seed}", f"float64_{SEEDS[0]}") for seed in SEEDS[1:]))


def draw(runs: Runs, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel="CPU seconds of training, on one thread", ylabel="Held-out word errors, %")
    for name, loss in LOSSES.items():
        for seed, points in enumerate(runs[name] if loss.colour else ()):
            seconds, rates = [point["cpu_seconds"] for point in points], [error_rate(point) for point in points]
            axes.plot(seconds, rates, ".-", color=loss.colour, linewidth=1, label=None if seed else loss.label)
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.set_title("Parakeet TDT 0.6B learns a new vocabulary: three seeds for each loss", loc="left", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e2e8f0")
    axes.legend(frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--root", type=Path, default=Path("/"), help="where the packages were unpacked; default: %(default)s")
    add("--model", default="nvidia/parakeet-tdt-0.6b-v3", help="a name or folder; default: %(default)s")
    add("--steps", type=int, default=200, help="default: %(default)s")
    add("--score-every", type=int, default=25, metavar="STEPS", help="default: %(default)s")
    add("--output", type=Path, default=Path("runs/convergence"), help="default: %(default)s")
    add("--picture", type=Path, default=ROOT / "docs/images/convergence.png", help="default: %(default)s")
    args = parser.parse_args()
    if min(args.steps, args.score_every) < 1:
        parser.error("--steps and --score-every must be at least 1")
    if not ((args.root / prompts.TRANSCRIPTS).is_file() and any((args.root / prompts.SOUNDS).glob("*.g722"))):
        parser.error(f"the speech is not under {args.root}. Install Debian's or Ubuntu's {prompts.PACKAGES}")

    runs = train_all(args)
    print_tables(runs, args.output)
    print_distances(args.output)
    draw(runs, args.picture)


if __name__ == "__main__":
    main()
