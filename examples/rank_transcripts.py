"""List a manifest's utterances, those whose text is most likely wrong first, by a pretrained model's loss.

python examples/rank_transcripts.py manifest.jsonl > ranking.jsonl
"""

from __future__ import annotations

import argparse
import json
import math
import sys
from pathlib import Path
from typing import Any

import soxr
import torch
from speech_data import DataError, Utterance, read_manifest
from tqdm import tqdm
from transformers import AutoProcessor, ParakeetForTDT

from cupy_rnnt.toolkits import fuse


@torch.no_grad()
def loss_per_label(model: Any, processor: Any, utterance: Utterance) -> float:
    """Return -log P(text | audio) over the text's number of labels, or inf if the clip is too short to score."""
    rate = processor.feature_extractor.sampling_rate
    batch = processor(soxr.resample(utterance.samples, utterance.rate, rate), utterance.text, sampling_rate=rate)
    loss = float(model(**batch.to(model.device), reduction="sum").loss)
    return math.inf if math.isnan(loss) else loss / max(batch["labels"].shape[1], 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("manifest", type=Path, help="JSON lines, each with audio_filepath and text")
    parser.add_argument("--model", default="nvidia/parakeet-tdt-0.6b-v3", help="a name or folder; default: %(default)s")
    args = parser.parse_args()
    segments = read_manifest(args.manifest)
    if not segments:
        raise DataError(f"{args.manifest} has no utterances.")
    try:
        processor, model = AutoProcessor.from_pretrained(args.model), ParakeetForTDT.from_pretrained(args.model)
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(f"error: cannot load the model {args.model}: {error}")
    fuse(model.eval().to("cuda" if torch.cuda.is_available() else "cpu"))

    scores = [loss_per_label(model, processor, each.read()) for each in tqdm(segments, "scoring", unit="utterance")]
    for score, segment in sorted(zip(scores, segments, strict=True), key=lambda pair: -pair[0]):
        row = {"where": segment.where, "audio_filepath": str(segment.path), "text": segment.text}
        print(json.dumps({"loss_per_label": score if score < math.inf else None, **row}))


if __name__ == "__main__":
    try:
        main()
    except DataError as error:
        sys.exit(f"error: {error}")
