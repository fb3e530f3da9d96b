"""Fine-tune Parakeet with LoRA, and report its word error rate on held-out speech before and after.

    python examples/finetune_parakeet.py --data manifest.jsonl
    python examples/finetune_parakeet.py --data free-spoken-digit-dataset --seconds 15 --steps 20

This is an ordinary training loop for transformers and peft. The one call of `fuse` is all that cupy_rnnt adds.
"""

from __future__ import annotations

import argparse
import random
import resource
import statistics
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import jiwer
import numpy as np
import soxr
import torch
from peft import LoraConfig, get_peft_model
from speech_data import Corpus, DataError, Utterance, load, write_transcripts
from tqdm import tqdm
from transformers import AutoProcessor, ParakeetForTDT

from cupy_rnnt.toolkits import fuse

WORDS = jiwer.Compose(
    [jiwer.ToLowerCase(), jiwer.RemovePunctuation(), jiwer.RemoveMultipleSpaces(), jiwer.ReduceToListOfListOfWords()]
)


class Step(NamedTuple):
    loss: float
    seconds: float
    cpu_seconds: float


def resampled(utterance: Utterance, rate: int) -> Utterance:
    return Utterance(soxr.resample(utterance.samples, utterance.rate, rate), rate, utterance.text)


def draw_clip(corpus: Corpus, rng: random.Random, rate: int, seconds: float) -> Utterance:
    """Join random utterances until they last long enough."""
    parts = [resampled(corpus.draw(rng), rate)]
    while sum(len(part.samples) for part in parts) < seconds * rate:
        parts.append(resampled(corpus.draw(rng), rate))
    text = " ".join(part.text for part in parts if part.text)
    return Utterance(np.concatenate([part.samples for part in parts]), rate, text)


def train(model: Any, processor: Any, corpus: Corpus, args: argparse.Namespace) -> list[Step]:
    model.train()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm1d):
            module.eval()  # The saved adapter would not hold new statistics.
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=args.learning_rate)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / args.steps)
    rng, rate = random.Random(args.seed), processor.feature_extractor.sampling_rate
    steps = []
    progress = tqdm(range(args.steps), "training", unit="step")
    for _ in progress:
        clips = [draw_clip(corpus, rng, rate, args.seconds) for _ in range(args.batch_size)]
        batch = processor([clip.samples for clip in clips], [clip.text for clip in clips], sampling_rate=rate)
        start, cpu_start = time.perf_counter(), time.process_time()

        loss = model(**batch.to(model.device)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

        steps.append(Step(loss.item(), time.perf_counter() - start, time.process_time() - cpu_start))
        progress.set_postfix(loss=f"{steps[-1].loss:.3f}", refresh=False)
    return steps


@torch.no_grad()
def evaluate(model: Any, processor: Any, utterances: list[Utterance], when: str, folder: Path) -> None:
    model.eval()
    rate, heard = processor.feature_extractor.sampling_rate, []
    for utterance in tqdm(utterances, "decoding", unit="utterance"):
        batch = processor(resampled(utterance, rate).samples, sampling_rate=rate).to(model.device)
        tokens = model.generate(**batch, return_dict_in_generate=True).sequences
        heard += processor.batch_decode(tokens, skip_special_tokens=True)
    said = [utterance.text for utterance in utterances]
    write_transcripts(folder / f"transcripts_{when}.tsv", said, heard)
    score = jiwer.process_words(said, heard, WORDS, WORDS)
    words = score.hits + score.substitutions + score.deletions
    print(f"Word error rate {when}: {f'{score.wer:.2%}' if words else 'undefined'} of {words} held-out words")


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="a JSON-lines manifest, or a folder of spoken digits")
    parser.add_argument("--model", default="nvidia/parakeet-tdt-0.6b-v3", help="a name or folder; default: %(default)s")
    parser.add_argument("--steps", type=int, default=200, help="default: %(default)s")
    parser.add_argument("--batch-size", type=int, default=4, help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=0, help="join utterances into clips of at least this length")
    parser.add_argument("--learning-rate", type=float, default=3e-4, help="default: %(default)s")
    parser.add_argument("--held-out", type=int, default=60, help="the most utterances to score; default: %(default)s")
    parser.add_argument("--no-fuse", action="store_true", help="use transformers' own joiner and loss, to compare")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--output", type=Path, default=Path("runs/parakeet"), help="default: %(default)s")
    args = parser.parse_args()
    if min(args.steps, args.batch_size, args.held_out) < 1:
        parser.error("--steps, --batch-size and --held-out must be at least 1")
    if not (0 <= args.seconds <= 400 and 0 < args.learning_rate <= 1):
        parser.error("--seconds must lie in [0, 400], and --learning-rate in (0, 1]")
    try:
        args.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the folder {args.output}: {error.strerror}")
    return args


def main() -> None:
    args = parse_arguments()
    corpus = load(args.data)
    held_out = random.Random(0).sample(corpus.held_out, min(args.held_out, len(corpus.held_out)))
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        processor, model = AutoProcessor.from_pretrained(args.model), ParakeetForTDT.from_pretrained(args.model)
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(f"error: cannot load the model {args.model}: {error}")

    model.encoder.layerdrop = 0  # Its default of 0.1 now and then skips a layer that the model cannot do without.
    torch.manual_seed(args.seed)
    model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")).to(device)
    if not args.no_fuse:
        fuse(model)

    evaluate(model, processor, held_out, "before", args.output)
    steps = train(model, processor, corpus, args)
    model.save_pretrained(args.output / "adapter")
    (args.output / "losses.txt").write_text("".join(f"{step.loss:.7g}\n" for step in steps))
    evaluate(model, processor, held_out, "after", args.output)
    print(
        f"Median step on {device}: {statistics.median(step.seconds for step in steps):.1f} s, with "
        f"{statistics.median(step.cpu_seconds for step in steps):.1f} s of CPU time. "
        f"Peak memory: {peak_bytes(device) / 2**30:.1f} GiB. The adapter, losses and transcripts are in {args.output}"
    )


if __name__ == "__main__":
    try:
        main()
    except DataError as error:
        sys.exit(f"error: {error}")
