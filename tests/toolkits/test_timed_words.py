"""The manual's recipe for words with times, on tiny random Parakeet models."""

import re

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from parakeets import BLANK, parakeet

from cupy_rnnt import TDT
from cupy_rnnt.torch import rnnt_align
from support import ROOT

PIECES = ["<unk>", "▁one", "<pad>", "▁two", "▁se", "ven", ".", "a", "b", "c", "<blank>"]


@pytest.mark.parametrize("kind", ["TDT", "RNNT"])
def test_words_get_the_times_of_their_pieces_on_the_models_own_logits(kind):
    page = {}
    exec(re.search(r"```py\n(.*?)```", (ROOT / "docs/alignment.md").read_text(encoding="utf-8"), re.DOTALL)[1], page)
    pieces = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1.0) for piece in PIECES], 0))
    pieces.pre_tokenizer, pieces.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    special = {"unk_token": "<unk>", "pad_token": "<pad>", "extra_special_tokens": ["<blank>"]}
    tokenizer = transformers.ParakeetTokenizer(tokenizer_object=pieces, **special)
    processor = transformers.ParakeetProcessor(transformers.ParakeetFeatureExtractor(feature_size=16), tokenizer)
    model, text = parakeet(kind).eval(), "one seven two."
    samples = np.random.default_rng(0).normal(size=32000).astype(np.float32)

    batch = processor([samples], [text], sampling_rate=16000)
    with torch.no_grad():
        logits = model(**{name: value for name, value in batch.items() if name != "labels"}).logits
        frames = model.get_audio_features(batch["input_features"], batch["attention_mask"]).attention_mask.sum(-1)
    topology = TDT(model.config.durations) if kind == "TDT" else "regular"
    best = rnnt_align(logits, batch["labels"], frames, [5], blank=BLANK, topology=topology)
    starts, ends = 0.08 * best.frames[0].numpy(), 0.08 * (best.frames + best.durations.clamp(min=1))[0].numpy()

    words, *times = zip(*page["timed_words"](model, processor, samples, text), strict=True)
    assert words == ("one", "seven", "two.")
    np.testing.assert_allclose(times, [starts[[0, 1, 3]], ends[[0, 2, 3]]])
