"""A recording of any length, rate and number of channels, encoded in chunks."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cupy_rnnt._core.scalars import is_integer
from cupy_rnnt.toolkits._aligner.transducer import Transducer

_CHUNK_SECONDS = 30
_CONTEXT_SECONDS = 2  # The encoder also hears this much on each side of a chunk.
_SHORTEST_SECONDS = 0.1  # Features are normalised by their spread, which takes a few of them.
_MOST_CHANNELS = 64


class Recording(NamedTuple):
    samples: NDArray[Any]  # [samples, channels], as the caller stores them.
    rate: int

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    def mono(self, start: int, stop: int, rate: int) -> Tensor:
        """Float32 samples at another rate, at which ``start`` and ``stop`` count too."""
        part = self.samples[round(start * self.rate / rate) : round(stop * self.rate / rate)]
        mono = part.mean(axis=1, dtype=np.float32)
        if part.dtype.kind != "f":
            limits = np.iinfo(part.dtype)
            half = (limits.max - limits.min + 1) / 2
            mono = (mono - (limits.min + half)) / half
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
    return Recording(array, int(rate))


def chunks_of(recording: Recording, model: Transducer) -> list[range]:
    """Each chunk's frames. They are of one size, since a short last one would be normalised badly."""
    frames = math.ceil(len(recording.samples) * model.sample_rate / (recording.rate * model.frame_samples))
    count = math.ceil(recording.seconds / _CHUNK_SECONDS)
    return [range(*ends) for ends in itertools.pairwise(frames * n // count for n in range(count + 1))]


def encode_chunk(recording: Recording, model: Transducer, frames: range) -> Tensor:
    """[1, len(frames), D]. The recording's last frame is missing if the encoder makes none from a remainder."""
    context = math.ceil(_CONTEXT_SECONDS * model.sample_rate / model.frame_samples)
    first, last = max(frames.start - context, 0), frames.stop + context
    samples = recording.mono(first * model.frame_samples, last * model.frame_samples, model.sample_rate)
    return model.encode(samples)[:, frames.start - first : frames.stop - first]
