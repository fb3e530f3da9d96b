"""Train a small speech recogniser, and report its word error rate on held-out speech.

    python examples/train_speech.py                                  # a synthetic signal
    python examples/train_speech.py --data free-spoken-digit-dataset --topology tdt
    torchrun --nproc-per-node 2 examples/train_speech.py --data manifest.jsonl

The loss and the decoder are in speech_model.py, and the readers in speech_data.py.
"""

from __future__ import annotations

import argparse
import math
import os
import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from pickle import UnpicklingError

import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from run_folder import add_output_options, run_in_folder
from speech_data import MELS, Corpus, DataError, load, log_mel, masked, write_transcripts
from speech_model import BLANK, Batch, Transducer
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from cupy_rnnt import TDT, plot_alignment
from cupy_rnnt.torch import rnnt_align, rnnt_occupancy

TOPOLOGIES: dict[str, str | TDT] = {"regular": "regular", "tdt": TDT([0, 1, 2, 3, 4], sigma=0.05)}


def collate(features: list[Tensor], texts: list[str], alphabet: list[str], device: torch.device) -> Batch:
    labels = [torch.tensor([alphabet.index(character) for character in text], dtype=torch.int64) for text in texts]
    return Batch(
        pad_sequence(features, batch_first=True).to(device),
        torch.tensor([len(frames) for frames in features], device=device),
        pad_sequence(labels, batch_first=True).to(device),
        torch.tensor([len(text) for text in texts], device=device),
    )


def train(model: nn.Module, corpus: Corpus, device: torch.device, args: argparse.Namespace) -> list[float]:
    """The model returns the sum of a batch's losses. Return each step's loss per label, over all ranks."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    wrapped = DistributedDataParallel(model) if ranks > 1 else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate, betas=(0.9, 0.98), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 50, 1 - step / args.steps))
    rng = random.Random(f"{args.seed} {rank}")
    losses = []
    progress = tqdm(range(args.steps), "training", unit="step", disable=rank > 0)
    for _ in progress:
        utterances = [corpus.draw(rng) for _ in range(args.batch_size)]
        features = [masked(log_mel(utterance), rng) for utterance in utterances]
        batch = collate(features, [utterance.text for utterance in utterances], corpus.alphabet, device)

        loss = wrapped(batch)
        totals = torch.stack([loss.detach(), batch.target_lengths.sum().float()])
        if ranks > 1:
            dist.all_reduce(totals)
        labels = totals[1].clamp(min=1)
        optimizer.zero_grad()
        (loss * ranks / labels).backward()  # DistributedDataParallel divides by the number of ranks again.
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()

        losses.append(float(totals[0] / labels))
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    return losses


def edit_distance(reference: Sequence[str], hypothesis: Sequence[str]) -> int:
    row = list(range(len(hypothesis) + 1))
    for i, wanted in enumerate(reference, 1):
        above, row = row, [i]
        for j, heard in enumerate(hypothesis):
            row.append(min(above[j] + (wanted != heard), above[j + 1] + 1, row[j] + 1))
    return row[-1]


def evaluate(
    decode: Callable[[Tensor], list[int]], corpus: Corpus, device: torch.device, path: Path, remark: str = ""
) -> None:
    errors = words = 0
    hypotheses = []
    for utterance in tqdm(corpus.held_out, "decoding", unit="utterance"):
        heard = "".join(corpus.alphabet[label] for label in decode(log_mel(utterance).to(device)))
        errors += edit_distance(utterance.text.split(), heard.split())
        words += len(utterance.text.split())
        hypotheses.append(heard)
    write_transcripts(path, [utterance.text for utterance in corpus.held_out], hypotheses)
    rate = f"{errors / words:.2%}" if words else "undefined"
    print(f"Word error rate: {rate} ({errors} errors in {words} held-out words) {remark}".rstrip())


def save_losses(losses: list[float], folder: Path) -> None:
    (folder / "losses.txt").write_text("".join(f"{loss:.7g}\n" for loss in losses))
    figure = Figure(figsize=(7, 4), layout="constrained")
    figure.add_subplot(xlabel="step", ylabel="loss per label", yscale="log").plot(range(1, len(losses) + 1), losses)
    figure.savefig(folder / "loss.png")


@torch.no_grad()
def save_alignment(model: Transducer, corpus: Corpus, device: torch.device, path: Path) -> None:
    utterance = next((utterance for utterance in corpus.held_out if utterance.text), corpus.held_out[0])
    batch = collate([log_mel(utterance)], [utterance.text], corpus.alphabet, device)
    encoded, predicted, lengths = model.joiner_inputs(batch)
    inputs = model.join(encoded, predicted), batch.targets, lengths, batch.target_lengths
    occupancy = rnnt_occupancy(*inputs, blank=BLANK, topology=model.topology)
    alignment = rnnt_align(*inputs, blank=BLANK, topology=model.topology)
    figure = Figure(figsize=(9, 5), layout="constrained")
    plot_alignment(occupancy[0], alignment.frames[0], utterance.text, ax=figure.add_subplot())
    figure.savefig(path)


def report(model: Transducer, losses: list[float], corpus: Corpus, device: torch.device, folder: Path) -> None:
    save_model(model, corpus, folder)
    save_losses(losses, folder)
    evaluate(model.eval().decode, corpus, device, folder / "transcripts.tsv")
    save_alignment(model, corpus, device, folder / "alignment.png")


def save_model(model: Transducer, corpus: Corpus, folder: Path) -> None:
    topology = next(name for name, topology in TOPOLOGIES.items() if topology == model.topology)
    settings = {"alphabet": corpus.alphabet, "topology": topology, "loss": model.loss, "width": model.width}
    torch.save({**settings, "state": model.state_dict()}, folder / "model.pt")


def load_model(folder: Path, corpus: Corpus) -> Transducer:
    try:
        saved = torch.load(folder / "model.pt", map_location="cpu")
    except (OSError, EOFError, RuntimeError, UnpicklingError) as error:
        raise DataError(f"{folder} must be the --output of train_speech.py, with its model.pt: {error}") from None
    if not isinstance(saved, dict) or "alphabet" not in saved:
        raise DataError(f"{folder / 'model.pt'} is another program's. Give the --output of train_speech.py.")
    if saved["alphabet"] != corpus.alphabet:
        raise DataError(f"the model in {folder} has other characters than this data. Give the --data that trained it.")
    model = Transducer(MELS, len(corpus.alphabet), TOPOLOGIES[saved["topology"]], saved["loss"], saved["width"])
    model.load_state_dict(saved["state"])
    return model


def common_options(
    description: str, output: str, steps: int | None = None, batch_size: int = 16, learning_rate: float = 3e-3
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--data", type=Path, help="a Free Spoken Digit Dataset folder, or a JSON-lines manifest")
    add("--steps", type=int, default=steps, help=f"default: {steps or '1200, or 300 without --data'}")
    add("--batch-size", type=int, default=batch_size, help="utterances per step and process; default: %(default)s")
    add("--learning-rate", type=float, default=learning_rate, help="default: %(default)s")
    add("--seed", type=int, default=0, help="default: %(default)s")
    add_output_options(parser, output)
    return parser


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    args = parser.parse_args()
    if args.steps is None:
        args.steps = 1200 if args.data else 300
    for name, least in {"steps": 1, "batch_size": 1, "learning_rate": 0, "width": 2, "weight": 0, "draws": 1}.items():
        if not least <= getattr(args, name, least) < math.inf:
            parser.error(f"--{name.replace('_', '-')} must be a number of at least {least}; got {getattr(args, name)}")
    return args


def choose_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    return device


def parse_arguments() -> argparse.Namespace:
    parser = common_options(__doc__, output="runs/speech")
    add = parser.add_argument
    add("--topology", choices=TOPOLOGIES, default="regular", help="default: %(default)s")
    add("--loss", choices=["fused", "plain", "pruned", "torchaudio"], default="fused", help="default: %(default)s")
    add("--width", type=int, default=96, help="of the encoder and the joiner; default: %(default)s")
    args = parse(parser)
    if args.loss == "torchaudio" and args.topology != "regular":
        parser.error("torchaudio's loss has only the regular topology")
    return args


def main(args: argparse.Namespace) -> None:
    start = time.perf_counter()
    corpus, device = load(args.data), choose_device()
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    first = not dist.is_initialized() or dist.get_rank() == 0
    if first:
        print(f"Training on {device} with the {args.loss} loss and the {args.topology} topology", flush=True)

    torch.manual_seed(args.seed)
    model = Transducer(MELS, len(corpus.alphabet), TOPOLOGIES[args.topology], args.loss, args.width).to(device)
    losses = train(model, corpus, device, args)
    if dist.is_initialized():
        dist.destroy_process_group()

    if first:
        report(model, losses, corpus, device, args.output)
        print(f"Took {time.perf_counter() - start:.0f} s. The model and its results are in {args.output}")


if __name__ == "__main__":
    run_in_folder(main, parse_arguments())
