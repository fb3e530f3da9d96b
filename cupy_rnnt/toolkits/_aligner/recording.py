"""A recording of any length, rate and number of channels, encoded in chunks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cupy_rnnt._core.scalars import is_integer
from cupy_rnnt.toolkits._aligner.model import Heard, SpeechModel

_CHUNK_SECONDS = 30
_CONTEXT_SECONDS = 2  # The encoder also hears this much on each side of a chunk.
_SHORTEST_SECONDS = 0.1  # Features are normalised by their spread, which takes a few of them.
_MOST_CHANNELS = 64
_BLOCK_SAMPLES = 1 << 20
_CANCELLED = 0.1  # The channels cancel if their sum has less than this share of their energy.
_SILENCE_SECONDS = 4  # Where nothing is heard for so long, any sound is encoded again, as is shorter speech beside it.
_SOUND_RATIO = 4  # A sound's amplitude is at least so many times the silence's.
_SOUND_MARGIN_SECONDS = 1  # It is encoded with this much on each side.


class Recording(NamedTuple):
    samples: NDArray[Any]  # [samples, channels], as the caller stores them.
    rate: int

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    def mono(self, start: int, stop: int, rate: int) -> Tensor:
        """Return float32 samples at another rate, at which ``start`` and ``stop`` count too."""
        mono = _floats(self.samples[round(start * self.rate / rate) : round(stop * self.rate / rate)]).mean(axis=1)
        if rate != self.rate:
            import soxr

            mono = soxr.resample(mono, self.rate, rate)
        return torch.from_numpy(mono)


def read_recording(samples: Any, rate: int) -> Recording:
    if not is_integer(rate) or rate < 1000:
        raise ValueError(f"sample_rate must be a whole number of hertz, such as 16000; got {rate!r}.")
    if isinstance(samples, Tensor):
        samples = (samples.float() if samples.dtype == torch.bfloat16 else samples).numpy(force=True)
    try:
        array = np.asarray(samples)
    except ValueError:  # Its items differ in shape, as (samples, rate) do.
        array = np.asarray(None)
    if array.dtype.kind not in "fiu" or (array.dtype.kind != "f" and array.itemsize > 4):
        got = array.dtype if isinstance(samples, np.ndarray) else type(samples).__name__
        raise TypeError(
            f"samples must be an array of floats, or of integers of up to 32 bits; got {got}. "
            "Read a file with samples, rate = soundfile.read(path), and pass sample_rate=rate."
        )
    if array.ndim not in (1, 2) or (array.ndim == 2 and min(array.shape) > _MOST_CHANNELS):
        raise ValueError(
            f"samples must be one recording: [samples], [samples, channels] or [channels, samples]; got shape "
            f"{array.shape}."
        )
    array = array[:, None] if array.ndim == 1 else array.T if array.shape[0] < array.shape[1] else array
    if not array.size or len(array) < _SHORTEST_SECONDS * rate:
        raise ValueError(
            f"samples must last at least {_SHORTEST_SECONDS} s; got shape {np.shape(samples)} at {rate} Hz."
        )
    if not np.isfinite([array.min(), array.max()]).all():
        first = np.isfinite(array).all(axis=1).argmin()
        raise ValueError(f"samples holds NaN or infinity, first at {first / rate:.3f} s. Replace those with 0.")
    return Recording(_without_cancelling(array), int(rate))


def _floats(samples: NDArray[Any]) -> NDArray[np.float32]:
    floats = samples.astype(np.float32)
    if samples.dtype.kind != "f":
        limits = np.iinfo(samples.dtype)
        half = (limits.max - limits.min + 1) / 2
        floats -= limits.min + half
        floats /= half
    return floats


def _without_cancelling(samples: NDArray[Any]) -> NDArray[Any]:
    """Keep only the loudest channel if the mean would be nearly silent, as when one wire is the wrong way round."""
    if samples.shape[1] == 1:
        return samples
    blocks = (_floats(samples[start : start + _BLOCK_SAMPLES]) for start in range(0, len(samples), _BLOCK_SAMPLES))
    products = np.sum([len(block) * np.cov(block.T, bias=True) for block in blocks], axis=0)
    return samples[:, products.diagonal().argmax(), None] if products.sum() < _CANCELLED * products.trace() else samples


def chunks_of(recording: Recording, model: SpeechModel) -> list[range]:
    """Share the recording's frames out among chunks."""
    frames = math.ceil(len(recording.samples) * model.sample_rate / (recording.rate * model.frame_samples))
    return _split(range(frames), math.ceil(recording.seconds / _CHUNK_SECONDS))


def _split(frames: range, count: int) -> list[range]:
    """Make parts of one size, since a short last one would be normalised badly."""
    return [frames[len(frames) * n // count : len(frames) * (n + 1) // count] for n in range(count)]


def encode_chunk(recording: Recording, model: SpeechModel, frames: range, context: float = _CONTEXT_SECONDS) -> Tensor:
    """Return [1, len(frames), D]. The recording's last frame is missing if the encoder makes none from a remainder."""
    extra = math.ceil(context / model.frame_seconds)
    first, last = max(frames.start - extra, 0), frames.stop + extra
    samples = recording.mono(first * model.frame_samples, last * model.frame_samples, model.sample_rate)
    return model.encode(samples)[:, frames.start - first : frames.stop - first]


def unheard_sounds(recording: Recording, model: SpeechModel, heard: list[Heard], frame_count: int) -> Iterator[range]:
    """Find the frames round each sound in a long span where decoding heard nothing, or only a few words.

    A model may miss or mishear a word in a chunk that is mostly silence, and yet hear it in a short one.
    """
    size, margin = model.frame_samples, math.ceil(_SOUND_MARGIN_SECONDS / model.frame_seconds)
    longest, times = _SILENCE_SECONDS / model.frame_seconds, np.array([one.frame for one in heard])
    runs = np.split(times, np.flatnonzero(np.diff(times) > longest + 2 * margin) + 1)
    trusted = [frame for run in runs if len(runs) == 1 or np.ptp(run) > longest for frame in run.tolist()]
    for before, after in itertools.pairwise([-margin, *trusted, frame_count + margin]):
        span = range(before + margin, after - margin)
        if len(span) < longest:
            continue
        samples = recording.mono(span.start * size, span.stop * size, model.sample_rate).numpy()
        loudness = np.abs(samples[: len(samples) // size * size] - samples.mean()).reshape(-1, size).mean(axis=1)
        loud = np.flatnonzero(loudness > _SOUND_RATIO * np.percentile(loudness, 10))
        for sound in np.split(loud, np.flatnonzero(np.diff(loud) > 2 * margin) + 1) if len(loud) else []:
            frames = span[max(sound[0] - margin, 0) : sound[-1] + margin]
            yield from _split(frames, math.ceil(len(frames) * model.frame_seconds / _CHUNK_SECONDS))
