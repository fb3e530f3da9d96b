"""What ``align`` should return, from a model's own logits, and what it must leave alone."""

import copy
import random

import numpy as np
import pytest
import torch

from cupy_rnnt.toolkits._aligner.model import GAP_PENALTY
from cupy_rnnt.torch import ctc_align, rnnt_align

TEXT = "\u201cDon\u2019t stop,\u201d she said; Version 3 cost $1,250."
PLAIN = "Don't stop, she said, Version 3 cost $1,250."
# Three seconds of changing tones.
PITCHES = np.random.default_rng(0).uniform(0, 1.7, (3, 30)).repeat(1600, axis=1) ** 2
SAMPLES = (0.1 * np.sin(PITCHES.cumsum(axis=1)).sum(axis=0)).astype(np.float32)


def assert_follow_the_logits(words, logits, labels, pieces, step, **options):
    """The pieces are the toolkit's own. Each word starts with one that starts with a space or its mark."""
    firsts = [u for u, piece in enumerate(pieces) if u == 0 or piece[0] in " \u2581"]
    gaps = torch.tensor([[u in (*firsts, len(labels)) for u in range(len(labels) + 1)]])
    lengths = [logits.shape[1]], [len(labels)]
    best = rnnt_align(logits, [labels], *lengths, gaps=gaps, gap_penalty=GAP_PENALTY, **options)
    frames, ends = best.frames[0].tolist(), (best.frames + best.durations.clamp(min=1))[0].tolist()
    classes = logits[0, :, :, : options["blank"] + 1].log_softmax(-1).cpu()
    for word, first, stop in zip(words, firsts, [*firsts[1:], len(labels)], strict=True):
        sounds = [u for u in range(first, stop) if pieces[u].strip(" \u2581.,'")]
        start = frames[sounds[0] if pieces[first] == " " else first]
        assert start - 1e-3 <= word.start / step < start + 1
        assert frames[sounds[-1]] < word.end / step <= ends[sounds[-1]] + 1e-3
        assert word.score == pytest.approx(np.mean([classes[frames[u], u, labels[u]] for u in sounds]), abs=1e-4)
    times = [time for word in words for time in (word.start, word.end)]
    assert times == sorted(times) and times[-1] <= len(SAMPLES) / 16000


def assert_follow_ctc(words, logits, labels, pieces, step, blank):
    """Each word has its labels' frames, and up to 20 ms more on each side."""
    firsts = [u for u, piece in enumerate(pieces) if u == 0 or piece[0] in " |\u2581"]
    gaps = torch.tensor([[u in (*firsts, len(labels)) for u in range(len(labels) + 1)]])
    best = ctc_align(
        logits, [labels], [logits.shape[1]], [len(labels)], blank=blank, gaps=gaps, gap_penalty=GAP_PENALTY
    )
    starts, ends = best.frames[0].tolist(), (best.frames + best.durations)[0].tolist()
    classes = logits[0].log_softmax(-1).cpu()
    for word, first, stop in zip(words, firsts, [*firsts[1:], len(labels)], strict=True):
        sounds = [u for u in range(first, stop) if pieces[u].strip(" |\u2581.,'")]
        assert -1e-5 < step * starts[sounds[0] if pieces[first] in " |" else first] - word.start < 0.02001
        assert -1e-5 < word.end - min(step * ends[sounds[-1]], len(SAMPLES) / 16000) < 0.02001
        means = [classes[starts[u] : ends[u], labels[u]].mean() for u in sounds]
        assert word.score == pytest.approx(np.mean(means), abs=1e-4)
    times = [time for word in words for time in (word.start, word.end)]
    assert times == sorted(times)


def assert_left_alone(model, call):
    """In training, with a part frozen."""
    expected = call(model.eval())
    model.train().decoder.eval()

    def state():
        parts = [(type(part), part.training) for part in model.modules()]
        flags = [parameter.requires_grad for parameter in model.parameters()]
        return parts, flags, torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    before, weights = state(), copy.deepcopy(model.state_dict())
    assert call(model) == expected
    assert state() == before

    def interrupt(*_):
        torch.rand(1)
        raise KeyboardInterrupt

    with model.encoder.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        call(model)
    assert state() == before and torch.is_grad_enabled()
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
