"""Tune a recogniser on the expected word errors of its own hypotheses (MWER), and rescore them to decode.

python examples/train_speech.py --data free-spoken-digit-dataset --output runs/speech
python examples/train_on_word_errors.py runs/speech --data free-spoken-digit-dataset
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from objectives import Hypotheses, Joiner, expected_errors, hypothesis_losses
from run_folder import run_in_folder
from speech_data import load
from speech_model import BLANK, Batch, Transducer
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from train_speech import choose_device, common_options, edit_distance, evaluate, load_model, parse, report, train

from cupy_rnnt.torch import JointRNNTLoss

OWN_WEIGHT = 0.1  # Of the plain loss, which alone can teach a transcript that no hypothesis has.


class Rescorer(nn.Module):
    def __init__(self, model: Transducer, alphabet: list[str], draws: int) -> None:
        super().__init__()
        self.model, self.alphabet, self.draws = model, alphabet, draws
        self.loss = JointRNNTLoss(blank=BLANK, activation="tanh", topology=model.topology, reduction="none")

    def search(self, features: Tensor) -> list[list[int]]:
        """The greedy transcript and a few random ones, each once. A beam search would go here."""
        found = [self.model.decode(features, sample=draw > 0) for draw in range(1 + self.draws)]
        return [labels for index, labels in enumerate(found) if labels not in found[:index]]

    def score(self, features: Tensor, feature_lengths: Tensor, lists: list[list[list[int]]]) -> tuple[Tensor, Tensor]:
        """Return the loss of every hypothesis in the utterances' lists, and the utterance that it belongs to."""
        rows = [torch.tensor(labels, dtype=torch.int64) for found in lists for labels in found]
        hypotheses = Hypotheses(
            pad_sequence(rows, batch_first=True).to(features.device),
            torch.tensor([len(row) for row in rows], device=features.device),
            torch.tensor([b for b, found in enumerate(lists) for _ in found], device=features.device),
        )
        *sides, frames = self.model.joiner_inputs(Batch(features, feature_lengths, *hypotheses[:2]))
        joiner = Joiner(*sides, torch.tanh, self.model.output)
        return hypothesis_losses(self.loss, joiner, frames, hypotheses), hypotheses.utterances

    def words(self, labels: list[int]) -> list[str]:
        return "".join(self.alphabet[label] for label in labels).split()

    def forward(self, batch: Batch) -> Tensor:
        """Return the sum over the batch."""
        lists, errors = [], []
        for features, frames, targets, length in zip(*batch, strict=True):
            lists.append(self.search(features[:frames]))
            errors += [edit_distance(self.words(targets[:length].tolist()), self.words(heard)) for heard in lists[-1]]
        losses, utterances = self.score(batch.features, batch.feature_lengths, lists)
        return expected_errors(losses, losses.new_tensor(errors), utterances) + OWN_WEIGHT * self.model(batch)

    @torch.no_grad()
    def decode(self, features: Tensor) -> list[int]:
        found = self.search(features)
        losses, _ = self.score(features[None], torch.tensor([len(features)], device=features.device), [found])
        return found[int(losses.argmin())]


def parse_arguments() -> argparse.Namespace:
    parser = common_options(__doc__, output="runs/word_errors", steps=100, batch_size=8, learning_rate=3e-4)
    parser.add_argument("model", type=Path, help="the --output of train_speech.py or distil.py, on the same data")
    parser.add_argument("--draws", type=int, default=3, help="random hypotheses an utterance; default: %(default)s")
    return parse(parser)


def main(args: argparse.Namespace) -> None:
    corpus, device = load(args.data), choose_device()
    model = load_model(args.model, corpus)
    rescorer = Rescorer(model, corpus.alphabet, args.draws).to(device)

    torch.manual_seed(args.seed)
    evaluate(model.decode, corpus, device, args.output / "before.tsv", "before")
    evaluate(rescorer.decode, corpus, device, args.output / "before_rescored.tsv", "before, rescored")
    losses = train(rescorer, corpus, device, args)
    report(model, losses, corpus, device, args.output)
    evaluate(rescorer.decode, corpus, device, args.output / "rescored.tsv", "rescored")


if __name__ == "__main__":
    run_in_folder(main, parse_arguments())
