"""Time and memory of examples/objectives.py on a real model's joiner, beside the same quantities on stored logits.

    python -m benchmarks.objectives parakeet.npz --durations 0 1 2 3 4 --rows 0

The student is the model with noise on both inputs. An utterance's hypotheses are its transcript, and copies with one
label changed that keep its predictor_out. For word errors, the hypotheses' losses are divided by their lengths, so that
each has a gradient. On stored logits, the divergence is taken over the whole lattice.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks import meters
from benchmarks.recorded import ARRAYS
from cupy_rnnt import TDT
from cupy_rnnt.torch import JointRNNTLoss, rnnt_loss, rnnt_occupancy
from examples.objectives import Hypotheses, Joiner, distillation_loss, expected_errors, hypothesis_losses

ACTIVATIONS = {"relu": torch.relu, "tanh": torch.tanh}
HYPOTHESES = 4
MIN_OCCUPANCY = 1e-3
SECONDS = 2.0  # Of timed calls for each figure.


def logits_of(joiner: Joiner) -> Tensor:
    return joiner.output(joiner.activation(joiner.encoded[:, :, None] + joiner.predicted[:, None]))


def gradients(total: Tensor, joiner: Joiner) -> list[Tensor]:
    leaves = joiner.encoded, joiner.predicted, *joiner.output.parameters()
    return [total.detach(), *torch.autograd.grad(total, leaves)]


class Jobs:
    """Each returns its result and any gradients, with the logits ``stored`` or without them."""

    def __init__(self, arrays: dict[str, Tensor], loss: JointRNNTLoss) -> None:
        self.loss, self.lattice = loss, {"blank": loss.blank, "topology": loss.topology}
        self.transcripts = targets, _, lengths = [arrays[name].long() for name in ARRAYS[4:]]
        encoded, predicted = arrays["encoder_out"].float(), arrays["predictor_out"].float()
        layer = nn.Linear(*arrays["weight"].shape[::-1], device=encoded.device)
        layer.load_state_dict({name: arrays[name] for name in ("weight", "bias")})
        self.model = Joiner(encoded, predicted, ACTIVATIONS[loss.activation], layer)

        torch.manual_seed(0)
        noisy = [(side + 0.3 * side.std() * torch.randn_like(side)).requires_grad_() for side in (encoded, predicted)]
        self.student = Joiner(*noisy, self.model.activation, layer)

        utterances = torch.arange(len(targets), device=encoded.device).repeat_interleave(HYPOTHESES)
        self.hypotheses = Hypotheses(targets[utterances], lengths[utterances], utterances)
        self.errors = (torch.arange(len(utterances), device=encoded.device) % HYPOTHESES > 0).float()
        for labels, length, wrong in zip(*self.hypotheses[:2], self.errors, strict=True):
            if wrong and length:
                position = int(torch.randint(int(length), ()))
                labels[position] = labels[(position - 1) % length]
        self.listed = Joiner(encoded.clone().requires_grad_(), predicted[utterances].requires_grad_(), *self.model[2:])

    def distillation(self, stored: bool) -> list[Tensor]:
        """The student's whole step: its own loss, and the divergence."""
        student, transcripts = self.student, self.transcripts
        if not stored:
            own = self.loss(student.encoded, student.predicted, student.output, *transcripts).sum()
            divergence = distillation_loss(self.loss, student, self.model, *transcripts, min_occupancy=MIN_OCCUPANCY)
            return gradients(own + divergence, student)
        durations = len(self.loss.topology.durations) if isinstance(self.loss.topology, TDT) else 0
        heads = [student.output.out_features - durations, durations]
        with torch.no_grad():
            logits = logits_of(self.model)
            weights = functional.threshold(rnnt_occupancy(logits, *transcripts, **self.lattice), MIN_OCCUPANCY, 0)
            taught = [head.softmax(3) for head in logits.split(heads, 3)]
        logits = logits_of(student)
        total = rnnt_loss(logits, *transcripts, reduction="sum", **self.lattice)
        for head, target in zip(logits.split(heads, 3), taught, strict=True):
            total = total + (weights * functional.kl_div(head.log_softmax(3), target, reduction="none").sum(3)).sum()
        return gradients(total, student)

    def _hypothesis_losses(self, stored: bool) -> Tensor:
        (labels, lengths, utterances), frames = self.hypotheses, self.transcripts[1]
        if not stored:
            return hypothesis_losses(self.loss, self.listed, frames, self.hypotheses)
        logits = logits_of(self.listed._replace(encoded=self.listed.encoded[utterances]))
        return rnnt_loss(logits, labels, frames[utterances], lengths, reduction="none", **self.lattice)

    def word_errors(self, stored: bool) -> list[Tensor]:
        # Undivided, the made-up hypotheses would be so unlikely that their gradients underflow.
        losses = self._hypothesis_losses(stored) / self.hypotheses.lengths.clamp(min=1)
        return gradients(expected_errors(losses, self.errors, self.hypotheses.utterances), self.listed)

    @torch.no_grad()
    def rescoring(self, stored: bool) -> list[Tensor]:
        return [self._hypothesis_losses(stored)]

    @torch.no_grad()
    def ranking(self, stored: bool) -> list[Tensor]:
        if stored:
            return [rnnt_loss(logits_of(self.model), *self.transcripts, reduction="none", **self.lattice)]
        return [self.loss(self.model.encoded, self.model.predicted, self.model.output, *self.transcripts)]


def compare(job: Callable[[bool], list[Tensor]], device: str) -> list[str]:
    """One row of the table."""
    job(False)  # What is set up once is no part of a step's memory.
    results, times, sizes = [], [], []
    for stored in (False, True):
        with meters.peak_memory(device) as memory:
            results.append(job(stored))
        sizes.append(memory.get("peak_bytes", np.nan) / 2**20)
        times.append(statistics.median(meters.timings(functools.partial(job, stored), device, SECONDS)))
    difference = max(float((ours - theirs).norm() / theirs.norm()) for ours, theirs in zip(*results, strict=True))
    return [*(f"{time:,.0f} ms" for time in times), *(f"{size:,.0f} MiB" for size in sizes), f"{difference:.0e}"]


def read(path: Path, rows: list[int] | None, device: str) -> dict[str, Tensor]:
    with np.lib.npyio.NpzFile(path) as file:
        if missing := [name for name in ARRAYS if name not in file]:
            raise ValueError(f"it has no {', '.join(missing)}; its arrays are {', '.join(file)}")
        arrays = {
            name: file[name] if name in ("weight", "bias") else file[name][rows or slice(None)] for name in ARRAYS
        }
    frames, labels = arrays["logit_lengths"].max(), arrays["target_lengths"].max()
    for name, length in {"encoder_out": frames, "predictor_out": labels + 1, "targets": labels}.items():
        arrays[name] = arrays[name][:, :length]  # Spare padding would cost only the stored logits.
    return {name: torch.tensor(array, device=device) for name, array in arrays.items()}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.objectives", description=__doc__)
    parser.formatter_class, add = argparse.RawDescriptionHelpFormatter, parser.add_argument
    add("joiner", type=Path, help=f"an .npz that holds {', '.join(ARRAYS)}")
    add("--durations", nargs="*", type=int, required=True, metavar="N", help="TDT's; no numbers for a regular model")
    add("--activation", choices=ACTIVATIONS, default="relu", help="default: %(default)s")
    add("--blank", type=int, default=-1, help="default: the last class before any durations")
    add("--rows", nargs="+", type=int, metavar="B", help="the utterances to use; default: all")
    args = parser.parse_args(argv)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        topology = TDT(args.durations) if args.durations else "regular"
        loss = JointRNNTLoss(blank=args.blank, activation=args.activation, topology=topology, reduction="none")
        jobs = Jobs(read(args.joiner, args.rows, device), loss)
        print(f"Losses, in float32 on {device}: {' '.join(f'{value:.4g}' for value in jobs.ranking(False)[0])}")
    except (OSError, IndexError, RuntimeError, TypeError, ValueError, zipfile.BadZipFile) as error:
        parser.error(f"cannot use {args.joiner}: {error}")
    print(
        "\n| | Time | on stored logits | Memory | on stored logits | Relative difference |\n|---|---|---|---|---|---|"
    )
    for job in (jobs.distillation, jobs.word_errors, jobs.rescoring, jobs.ranking):
        print(f"| {job.__name__} | {' | '.join(compare(job, device))} |", flush=True)


if __name__ == "__main__":
    main()
