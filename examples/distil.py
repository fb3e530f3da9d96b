"""Train a small recogniser on its own loss, plus its divergence from a teacher that train_speech.py has trained.

python examples/train_speech.py --data free-spoken-digit-dataset --output runs/teacher
python examples/distil.py runs/teacher --data free-spoken-digit-dataset
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from objectives import Joiner, distillation_loss
from run_folder import run_in_folder
from speech_data import MELS, load
from speech_model import BLANK, Batch, Transducer
from torch import Tensor, nn
from train_speech import choose_device, common_options, load_model, parse, report, train

from cupy_rnnt.torch import JointRNNTLoss


class Distillation(nn.Module):
    def __init__(self, student: Transducer, teacher: Transducer, weight: float) -> None:
        super().__init__()
        self.student, self.teacher, self.weight = student, teacher.requires_grad_(False), weight
        self.loss = JointRNNTLoss(
            blank=BLANK, activation="tanh", topology=teacher.topology, reduction="none", zero_infinity=True
        )

    def forward(self, batch: Batch) -> Tensor:
        """Return the sum over the batch."""
        *sides, frames = self.student.joiner_inputs(batch)
        student = Joiner(*sides, torch.tanh, self.student.output)
        teacher = Joiner(*self.teacher.joiner_inputs(batch)[:2], torch.tanh, self.teacher.output)
        transcripts = batch.targets, frames, batch.target_lengths
        own = self.loss(*sides, student.output, *transcripts).sum()
        return own + self.weight * distillation_loss(self.loss, student, teacher, *transcripts)


def parse_arguments() -> argparse.Namespace:
    parser = common_options(__doc__, output="runs/student")
    parser.add_argument("teacher", type=Path, help="the --output of train_speech.py, on the same data")
    parser.add_argument("--width", type=int, default=32, help="the student's; default: %(default)s")
    parser.add_argument("--weight", type=float, default=1.0, help="of the divergence; default: %(default)s")
    return parse(parser)


def main(args: argparse.Namespace) -> None:
    corpus, device = load(args.data), choose_device()
    teacher = load_model(args.teacher, corpus)

    torch.manual_seed(args.seed)
    student = Transducer(MELS, teacher.classes, teacher.topology, "fused", args.width)
    losses = train(Distillation(student, teacher, args.weight).to(device), corpus, device, args)
    report(student, losses, corpus, device, args.output)


if __name__ == "__main__":
    run_in_folder(main, parse_arguments())
