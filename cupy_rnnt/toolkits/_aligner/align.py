"""``align``: from a model, a recording and a transcript to words with times and scores."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from cupy_rnnt._core.scalars import flag
from cupy_rnnt.toolkits._aligner.recording import chunks_of, encode_chunk, read_recording
from cupy_rnnt.toolkits._aligner.stretches import stretches_of
from cupy_rnnt.toolkits._aligner.timing import Emission, emissions_of, timed_words
from cupy_rnnt.toolkits._aligner.transcript import Written, has_sound, read_transcript
from cupy_rnnt.toolkits._aligner.transducer import Transducer, read_joiner
from cupy_rnnt.toolkits._fuse import transducers_in
from cupy_rnnt.toolkits._words import Word
from cupy_rnnt.torch._functional import joint_rnnt_align

_ALIGNERS = {"_transformers": "transformers", "_nemo": "nemo"}
_PIECE_FRAMES = 256
# What a frame between two words costs at most. With none, a word is taken from speech nearby that the text lacks.
_GAP_PENALTY = 1.0
_QUIET_SECONDS = 60  # A shorter recording shows no progress.


def align(
    model: nn.Module,
    samples: Any,
    text: str,
    processor: Any = None,
    *,
    sample_rate: int | None = None,
    language: str | None = None,
    progress: bool = True,
) -> list[Word]:
    """Return each word of a recording's transcript, as it was written, with its times and its score.

    The recording may last hours, and hold speech that the text lacks. The text may hold words that are never spoken.

    Parameters
    ----------
    model : Module
        A transducer of transformers (Parakeet, Nemotron) or of NeMo. It may be fused, or in a wrapper such as peft's.
        It runs in evaluation mode, and is left as it was found.
    samples : array or tensor
        ``[samples]``, or with an axis of channels, which are averaged. Integers are scaled by their type's range.
    text : str
        The transcript, with its own capitals, punctuation and line breaks.
    processor : optional
        The processor of a transformers model.
    sample_rate : int, optional
        The rate of ``samples``, if it is not the model's.
    language : str, optional
        For a model that is prompted with the language, or has a tokenizer for each. Other models ignore it.
    progress : bool
        Show progress bars on stderr, for a recording of more than a minute.
    """
    from tqdm import tqdm

    if not isinstance(text, str):
        raise TypeError(f"text must be the whole transcript, as one str; got {type(text).__name__}.")
    progress = flag("progress", progress)
    with _evaluating(model) as (module, kind):
        transducer: Transducer = kind(module, processor, language)
        written = read_transcript(text, transducer.tokenize)
        if not written:
            return []
        recording = read_recording(samples, transducer.sample_rate if sample_rate is None else sample_rate)
        if not any(token.sounds for word in written for token in word.tokens):
            if not has_sound(text):
                return timed_words(written, [], recording.seconds)
            raise ValueError(
                f"The model's vocabulary can write none of the text, which starts {text.strip()[:40]!r}. "
                "Use a model of that language, and write numbers in words if it has no digits."
            )
        bar = functools.partial(tqdm, disable=not progress or recording.seconds <= _QUIET_SECONDS)
        chunks = bar(chunks_of(recording, transducer), "encoding", unit="chunk")
        encoded = torch.cat([encode_chunk(recording, transducer, frames) for frames in chunks], 1)
        emissions = _emissions(transducer, encoded, written, recording.seconds, bar)
    return timed_words(written, emissions, recording.seconds)


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[tuple[nn.Module, Any]]:
    """Find the transducer and the class that knows it. Each part's mode and the random state come back."""
    found = {part: _ALIGNERS[name] for part, name in transducers_in(model).items() if name in _ALIGNERS}
    if len(found) != 1:
        raise TypeError(
            f"model must be one transducer of transformers (Parakeet, Nemotron) or NeMo; got {type(model).__name__}, "
            f"which holds {len(found)}. With any other model, call cupy_rnnt.torch.joint_rnnt_align or ctc_align."
        )
    [(transducer, module)] = found.items()
    kind = importlib.import_module(f"{__package__}.{module}").Transducer
    cards = {parameter.device for parameter in transducer.parameters() if parameter.is_cuda}
    training = [part for part in model.modules() if part.training]
    try:
        for part in training:
            part.training = False
        with torch.random.fork_rng(list(cards)), torch.no_grad():
            yield transducer, kind
    finally:
        for part in training:
            part.training = True


def _emissions(model: Transducer, encoded: Tensor, written: list[Written], seconds: float, bar: Any) -> list[Emission]:
    """Each label's place on the best path."""
    labels = torch.tensor([[token.label for word in written for token in word.tokens]])
    gaps = torch.zeros(1, labels.shape[1] + 1, dtype=torch.bool)
    gaps[0, [0, *itertools.accumulate(len(word.tokens) for word in written)]] = True
    joiner = read_joiner(model, encoded, model.predict(labels))
    stretches = stretches_of(model, encoded, written, bar)
    frames, durations, scores = [], [], []
    for stretch in bar([one for one in stretches if one.labels.start < one.labels.stop], "aligning", unit="stretch"):
        nodes = slice(stretch.labels.start, stretch.labels.stop + 1)
        own_frames, own_labels = joiner.encoder_out[:, stretch.frames], labels[:, stretch.labels]
        best = joint_rnnt_align(
            own_frames,
            joiner.predictor_out[:, nodes],
            joiner.weight,
            joiner.bias,
            own_labels,
            [own_frames.shape[1]],
            [own_labels.shape[1]],
            blank=model.blank,
            activation=joiner.activation,
            topology=model.topology,
            piece_frames=_PIECE_FRAMES,
            gaps=gaps[:, nodes],
            gap_penalty=_GAP_PENALTY,
        )
        if best.scores.isnan():
            raise ValueError("The model gives NaN on this recording. Check its weights, or run it in float32.")
        if best.scores.isinf():
            raise ValueError(
                f"The model has no way to emit the text's {labels.shape[1]} labels in the recording's "
                f"{encoded.shape[1]} frames. Check that the text is this recording's, and sample_rate too."
            )
        assert best.durations is not None and best.label_scores is not None
        frames += (stretch.frames.start + best.frames[0]).tolist()
        durations += best.durations[0].tolist()
        scores += best.label_scores[0].tolist()
    return emissions_of(frames, durations, scores, model.frame_samples / model.sample_rate, seconds)
