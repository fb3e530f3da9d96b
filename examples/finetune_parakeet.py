"""Fine-tune Parakeet on text in any script, and report its errors on held-out speech before and after.

    python examples/finetune_parakeet.py --data manifest.jsonl
    python examples/finetune_parakeet.py --data manifest.jsonl --freeze-encoder --new-tokenizer 300

This is an ordinary training loop for transformers and peft. The one call of `fuse` is all that cupy_rnnt adds.
parakeet_vocabulary.py changes the vocabulary, and frozen_encoder.py caches the encoder's output.
"""

from __future__ import annotations

import argparse
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jiwer
import numpy as np
import soxr
import torch
from frozen_encoder import AlreadyEncoded, EncoderCache
from parakeet_vocabulary import add_characters, labels_of, replace_tokenizer
from peft import LoraConfig, get_peft_model
from run_folder import add_output_options, run_in_folder
from safetensors import SafetensorError
from speech_data import Corpus, DataError, Utterance, manifest, spoken_digits, write_transcripts
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm
from transformers import AutoConfig, AutoProcessor, BatchFeature, ParakeetForRNNT, ParakeetForTDT

from cupy_rnnt.toolkits import fuse

MODEL_CLASSES = {"parakeet_rnnt": ParakeetForRNNT, "parakeet_tdt": ParakeetForTDT}
PLAIN = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation(), jiwer.RemoveMultipleSpaces(), jiwer.Strip()])
LORA_RATE, FULL_RATE = 3e-4, 3e-3  # The learning rates of adapters, and of layers that train in full.

Clip = list[Utterance]  # Heard one after the other.


class Step(NamedTuple):
    loss: float
    seconds: float
    cpu_seconds: float


class Recogniser:
    """A model, with what turns speech and text into its inputs."""

    def __init__(self, model: Any, processor: Any, cache: EncoderCache | None) -> None:
        self.model, self.processor, self.cache = model, processor, cache
        self.rate = processor.feature_extractor.sampling_rate

    def samples(self, utterance: Utterance) -> np.ndarray:
        """Return the audio at the model's rate. It lasts at least 0.1 s, or its features could be NaN."""
        samples = soxr.resample(utterance.samples, utterance.rate, self.rate)
        return np.pad(samples, (0, max(self.rate // 10 - len(samples), 0)))

    def audio_inputs(self, clips: Sequence[Clip]) -> BatchFeature:
        samples = [[self.samples(utterance) for utterance in clip] for clip in clips]
        if self.cache:
            return self.cache.batch(samples).to(self.model.device)
        return self.processor([np.concatenate(clip) for clip in samples], sampling_rate=self.rate).to(self.model.device)

    def training_inputs(self, clips: Sequence[Clip]) -> BatchFeature:
        config, batch = self.model.config, self.audio_inputs(clips)
        texts = [" ".join(utterance.text for utterance in clip if utterance.text) for clip in clips]
        labels = [torch.tensor(labels_of(text, self.processor.tokenizer), dtype=torch.int64) for text in texts]
        # To count the labels, TDT's model looks for the padding token, and RNN-T's for the blank.
        padding = config.pad_token_id if config.model_type == "parakeet_tdt" else config.blank_token_id
        batch["labels"] = pad_sequence(labels, batch_first=True, padding_value=padding)
        batch["decoder_input_ids"] = torch.nn.functional.pad(batch["labels"], (1, 0), value=config.blank_token_id)
        batch["label_counts"] = torch.tensor([len(row) for row in labels])
        return batch.to(self.model.device)

    def summed_loss(self, batch: BatchFeature) -> Tensor:
        inputs = {name: batch[name] for name in ("input_features", "attention_mask", "decoder_input_ids", "labels")}
        return self.model(**inputs, reduction="sum").loss

    @torch.no_grad()
    def transcribe(self, utterances: Sequence[Utterance]) -> list[str]:
        self.model.eval()
        heard = []
        size = 64 if self.cache else 4  # The encoder needs much memory for a large batch.
        for start in range(0, len(utterances), size):
            batch = self.audio_inputs([[utterance] for utterance in utterances[start : start + size]])
            frames = batch["input_features"].shape[1]
            # Without the real encoder, the model cannot work out its usual limit.
            limit = {"max_new_tokens": self.model.config.max_symbols_per_step * frames} if self.cache else {}
            tokens = self.model.generate(**batch, **limit).sequences
            heard += self.processor.batch_decode(tokens, skip_special_tokens=True)
        return heard


def load_corpus(args: argparse.Namespace) -> Corpus:
    if args.data.is_dir():
        return spoken_digits(args.data)
    return manifest(args.data, args.held_out_data, keep_case=True)


def load_model(name: str) -> tuple[Any, Any]:
    try:
        kind = AutoConfig.from_pretrained(name).model_type
        if kind not in MODEL_CLASSES:
            raise ValueError(f"it is a {kind}, and this example trains a {' or a '.join(MODEL_CLASSES)}")
        model = MODEL_CLASSES[kind].from_pretrained(name, dtype=torch.float32)
        processor = AutoProcessor.from_pretrained(name)
    except (OSError, RuntimeError, SafetensorError, ValueError) as error:
        raise DataError(f"cannot load the model {name}: {error}") from None
    if model.generation_config.eos_token_id is None:  # A batch's shorter rows would go on decoding after their end.
        model.generation_config.eos_token_id = model.config.pad_token_id
    return model.to("cuda" if torch.cuda.is_available() else "cpu"), processor


def prepare(corpus: Corpus, args: argparse.Namespace) -> tuple[Recogniser, bool]:
    """Load the model, fit its vocabulary to the text, and choose what trains. Also return whether it has new tokens."""
    model, processor = load_model(args.model)
    texts, held_out_texts = corpus.training_texts, corpus.held_out_texts
    torch.manual_seed(args.seed)
    if args.new_tokenizer:
        processor = replace_tokenizer(model, processor, texts, held_out_texts, args.new_tokenizer)
        has_new_tokens = True
        print(f"Trained a new tokenizer of {len(processor.tokenizer) - 1} tokens and the blank")
    else:
        processor, characters = add_characters(model, processor, texts + held_out_texts)
        has_new_tokens = bool(characters)
        print(f"Added {len(characters)} characters that the tokenizer could not write")

    cache = None
    if args.freeze_encoder:
        try:
            cache = EncoderCache(model.encoder, processor.feature_extractor, args.cache)
        except OSError as error:
            raise DataError(f"cannot write to {args.cache}: {error.strerror}. Choose another --cache.") from None
        model.encoder = AlreadyEncoded()
    else:
        model.encoder.layerdrop = 0  # Its default of 0.1 now and then skips a layer that the model cannot do without.
        model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
        if has_new_tokens:  # LoRA alone could not learn them.
            model.decoder.requires_grad_(True)
            model.joint.requires_grad_(True)
    if not args.no_fuse:
        fuse(model)
    return Recogniser(model, processor, cache), has_new_tokens


def draw_clip(corpus: Corpus, rng: random.Random, seconds: float) -> Clip:
    """Draw random utterances until they last long enough."""
    clip = [corpus.draw(rng)]
    while sum(len(utterance.samples) / utterance.rate for utterance in clip) < seconds:
        clip.append(corpus.draw(rng))
    return clip


def train(
    recogniser: Recogniser, summed_loss: Callable[[BatchFeature], Tensor], corpus: Corpus, args: argparse.Namespace
) -> Iterator[Step]:
    """Take the steps, and yield after each."""
    model, rng = recogniser.model, random.Random(args.seed)
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    groups = [
        {"params": parameter, "lr": args.learning_rate or (LORA_RATE if "lora_" in name else FULL_RATE)}
        for name, parameter in parameters.items()
    ]
    optimizer = torch.optim.AdamW(groups, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / args.steps)
    for _ in range(args.steps):
        batch = recogniser.training_inputs([draw_clip(corpus, rng, args.seconds) for _ in range(args.batch_size)])
        model.train()
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm1d):
                module.eval()  # Small batches would spoil its statistics, and an adapter would not hold them.
        start, cpu_start = time.perf_counter(), time.process_time()

        loss = summed_loss(batch) / batch["label_counts"].sum().clamp(min=1)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters.values(), 1.0, error_if_nonfinite=True)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

        yield Step(loss.item(), time.perf_counter() - start, time.process_time() - cpu_start)


def count_errors(said: list[str], heard: list[str], compare: Any = jiwer.process_words) -> tuple[int, int]:
    """Return the errors, and the number of words that were said. Case and punctuation do not count."""
    score = compare(PLAIN(said), PLAIN(heard))
    return score.substitutions + score.deletions + score.insertions, score.hits + score.substitutions + score.deletions


def evaluate(recogniser: Recogniser, utterances: list[Utterance], when: str, folder: Path) -> None:
    said, heard = [utterance.text for utterance in utterances], recogniser.transcribe(utterances)
    write_transcripts(folder / f"transcripts_{when}.tsv", said, heard)
    # Characters are the measure for a script that has no spaces.
    for unit, compare in {"word": jiwer.process_words, "character": jiwer.process_characters}.items():
        errors, total = count_errors(said, heard, compare)
        rate = f"{errors / total:.2%}" if total else "undefined"
        print(f"{unit.title()} error rate {when}: {rate} of {total} held-out {unit}s")


def save(recogniser: Recogniser, has_new_tokens: bool, folder: Path) -> None:
    """Write the whole model, which needs only transformers. Write the adapter too, if nothing else has changed."""
    model = recogniser.model
    with tempfile.TemporaryDirectory(dir=folder) as name:  # An older model stays until the new one is whole.
        unfinished = Path(name)
        if recogniser.cache:
            model.encoder = recogniser.cache.encoder
        else:
            if not has_new_tokens:
                model.save_pretrained(unfinished / "adapter")
            model = model.merge_and_unload()
        model.save_pretrained(unfinished / "model")
        recogniser.processor.save_pretrained(unfinished / "model")
        for part in ("model", "adapter"):
            if (folder / part).exists():
                shutil.move(folder / part, unfinished / f"old_{part}")
            if (unfinished / part).exists():
                shutil.move(unfinished / part, folder / part)


def peak_memory(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.max_memory_allocated(device) / 2**30:.1f} GiB"
    if sys.platform == "win32":
        return "not measured"
    import resource

    return (
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == 'darwin' else 2**20):.1f} GiB"
    )


def parse_arguments(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="a JSON-lines manifest, or a folder of spoken digits")
    add("--held-out-data", type=Path, help="a manifest to score; default: every tenth utterance of --data")
    add("--model", default="nvidia/parakeet-tdt-0.6b-v3", help="a name or folder; default: %(default)s")
    add("--new-tokenizer", type=int, metavar="TOKENS", help="train one of this size; default: add missing characters")
    add("--freeze-encoder", action="store_true", help="train the rest on the encoder's cached output; default: LoRA")
    add("--cache", type=Path, default=Path("runs/encoder_cache"), help="for that output; default: %(default)s")
    add("--steps", type=int, default=200, help="default: %(default)s")
    add("--batch-size", type=int, default=4, help="default: %(default)s")
    add("--seconds", type=float, default=0, help="join utterances into clips of at least this length")
    add("--learning-rate", type=float, help=f"default: {LORA_RATE} for LoRA, {FULL_RATE} for layers trained in full")
    add("--held-out", type=int, default=60, help="the most utterances to score; default: %(default)s")
    add("--no-fuse", action="store_true", help="use transformers' own joiner and loss, to compare")
    add("--seed", type=int, default=0, help="default: %(default)s")
    add_output_options(parser, "runs/parakeet")
    args = parser.parse_args(arguments)
    for name in ("steps", "batch_size", "held_out", "new_tokenizer"):
        if (value := getattr(args, name)) is not None and value < 1:
            parser.error(f"--{name.replace('_', '-')} must be at least 1; got {value}")
    if not 0 <= args.seconds <= 400:
        parser.error(f"--seconds must lie in [0, 400]; got {args.seconds}")
    if args.learning_rate is not None and not 0 < args.learning_rate <= 1:
        parser.error(f"--learning-rate must lie in (0, 1]; got {args.learning_rate}")
    if args.held_out_data and args.data.is_dir():
        parser.error(f"--held-out-data needs --data to be a manifest; got the folder {args.data}")
    return args


def main(args: argparse.Namespace) -> None:
    corpus = load_corpus(args)
    held_out = random.Random(0).sample(corpus.held_out, min(args.held_out, len(corpus.held_out)))
    recogniser, has_new_tokens = prepare(corpus, args)

    evaluate(recogniser, held_out, "before", args.output)
    steps = []
    progress = tqdm(train(recogniser, recogniser.summed_loss, corpus, args), "training", args.steps, unit="step")
    for step in progress:
        steps.append(step)
        progress.set_postfix(loss=f"{step.loss:.3f}", refresh=False)
    (args.output / "losses.txt").write_text("".join(f"{step.loss:.7g}\n" for step in steps))
    evaluate(recogniser, held_out, "after", args.output)
    save(recogniser, has_new_tokens, args.output)

    device = recogniser.model.device
    print(
        f"Median step on {device}: {statistics.median(step.seconds for step in steps):.1f} s, with "
        f"{statistics.median(step.cpu_seconds for step in steps):.1f} s of CPU time. "
        f"Peak memory: {peak_memory(device)}. The model, losses and transcripts are in {args.output}"
    )


if __name__ == "__main__":
    run_in_folder(main, parse_arguments())
