"""One run of convergence.py, in a process of its own. It is examples/finetune_parakeet.py, watched as it trains."""

from __future__ import annotations

import argparse
import hashlib
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from cupy_rnnt import TDT
from cupy_rnnt._losses import screening
from cupy_rnnt.torch import JointRNNTLoss, additive_rnnt_loss, choose_band_starts

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import finetune_parakeet as example
from speech_data import read_manifest

BAND_WIDTH = 5


class PrunedLoss:
    """The recipe of docs/pruned.md. Its additive joiner is new, and trains with the model."""

    def __init__(self, model: Any) -> None:
        config, head = model.config, model.joint.head
        self.model = model
        model.encoder_head, model.predictor_head = (nn.Linear(head.in_features, head.out_features) for _ in range(2))
        topology = TDT(config.durations) if hasattr(config, "durations") else "regular"
        self.lattice: dict[str, Any] = {"blank": config.blank_token_id, "topology": topology}
        self.banded = JointRNNTLoss(
            activation=config.hidden_act, band_width=BAND_WIDTH, reduction="sum", **self.lattice
        )

    def __call__(self, batch: Any) -> Tensor:
        model = self.model
        encoded, predicted = model.encoder_projector(batch["input_features"]), model.decoder(batch["decoder_input_ids"])
        transcripts = batch["labels"], batch["attention_mask"].sum(dim=1), batch["label_counts"]
        cheap = model.encoder_head(encoded), model.predictor_head(predicted)
        starts = choose_band_starts(*cheap, *transcripts, band_width=BAND_WIDTH, **self.lattice)
        pruned = self.banded(encoded, predicted, model.joint.head, *transcripts, band_starts=starts)
        return pruned + 0.5 * additive_rnnt_loss(*cheap, *transcripts, reduction="sum", **self.lattice)


@contextmanager
def cells_scored() -> Iterator[list[int]]:
    """Collect the number of cells whose logits the fused joiner's forward pass makes, round by round."""
    counts, score = [], screening._score

    def counted(model: Any, ledger: Any, selection: Any) -> None:
        counts.append(int(selection.ends[-1]))
        score(model, ledger, selection)

    with mock.patch.object(screening, "_score", counted):
        yield counts


def peak_bytes() -> int:
    """Return the most memory that this process has held so far."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def fill_cache(args: argparse.Namespace) -> None:
    recogniser, _ = example.prepare(example.load_corpus(args), args)
    for segment in example.tqdm(read_manifest(args.data) + read_manifest(args.held_out_data), "encoding"):
        recogniser.audio_inputs([[segment.read()]])


def run(loss: str, score_every: int, args: argparse.Namespace) -> None:
    """Train, and add a line to progress.jsonl after every few steps. Save the weights at the end."""
    args.no_fuse = loss in ("stored", "pruned")
    corpus = example.load_corpus(args)
    recogniser, _ = example.prepare(corpus, args)
    weights = [*recogniser.model.parameters()]  # Without the pruned loss's own.
    summed_loss = PrunedLoss(recogniser.model) if loss == "pruned" else recogniser.summed_loss
    inputs_digest = hashlib.sha256(nn.utils.parameters_to_vector(weights).detach().numpy())
    cells: list[int] = []
    if loss == "float64":
        recogniser.model.double().encoder_projector.register_forward_pre_hook(lambda _, inputs: inputs[0].double())

    def watched_loss(batch: Any) -> Tensor:
        frames = batch["attention_mask"].sum(dim=1)
        inputs_digest.update(frames.numpy().tobytes() + batch["labels"].numpy().tobytes())
        cells.append(int((frames * (batch["label_counts"] + 1)).sum()))
        return summed_loss(batch)

    steps, bytes_before = [], peak_bytes()
    args.output.mkdir(parents=True, exist_ok=True)
    with cells_scored() as scored, (args.output / "progress.jsonl").open("w", encoding="utf-8") as progress:
        for step in example.train(recogniser, watched_loss, corpus, args):
            steps.append(step)
            if len(steps) % score_every and len(steps) < args.steps:
                continue
            heard = recogniser.transcribe(corpus.held_out)
            errors, words = example.count_errors(corpus.held_out_texts, heard)
            point = {
                "step": len(steps),
                "cpu_seconds": sum(step.cpu_seconds for step in steps),
                "loss": sum(step.loss for step in steps[-len(cells) :]) / len(cells),
                "errors": errors,
                "words": words,
                "share_scored": 1.0 if loss == "stored" else sum(scored) / sum(cells),
                "bytes_before": bytes_before,
                "peak_bytes": peak_bytes(),
                "first_weights_and_batches": inputs_digest.hexdigest(),
                "heard": heard,
            }
            print(json.dumps(point), file=progress, flush=True)
            print(f"Step {len(steps)}: {errors} errors in {words} words", flush=True)
            cells.clear()
            scored.clear()
    torch.save(nn.utils.parameters_to_vector(weights).detach().float(), args.output / "weights.pt")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("job", choices=["encode", "fused", "stored", "pruned", "float64"])
    parser.add_argument("--score-every", type=int, default=50)
    own, for_example = parser.parse_known_args()
    if own.job == "encode":
        fill_cache(example.parse_arguments(for_example))
    else:
        run(own.job, own.score_every, example.parse_arguments(for_example))
