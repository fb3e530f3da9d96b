"""A picture of one utterance's alignment."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cupy_rnnt._arrays import calls
from cupy_rnnt._core import dlpack
from cupy_rnnt._core.interfaces import AnyArray


def plot_alignment(
    occupancy: AnyArray, frames: AnyArray, tokens: Sequence[object] | None = None, *, ax: Any = None
) -> Any:
    """Draw one utterance's occupancy with its best path, and return the matplotlib ``Axes``.

    Parameters
    ----------
    occupancy : [T, U + 1] array or tensor
        ``rnnt_occupancy(...)[b]``. Its padding is left out.
    frames : [U] array or tensor
        ``rnnt_align(...).frames[b]``.
    tokens : sequence, optional
        The name of each of the utterance's labels, in order. A string gives one per character.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, on a new figure; save it with ``ax.figure.savefig(path)``.
    """
    occupancy, frames = _on_host("occupancy", occupancy), _on_host("frames", frames)
    if occupancy.ndim != 2 or frames.ndim != 1:
        raise ValueError(
            f"occupancy must be [T, U + 1] and frames [U]; got shapes {occupancy.shape} and {frames.shape}. "
            "Pass one utterance: occupancy[b] and alignment.frames[b]."
        )
    if not (occupancy > 0).any():
        raise ValueError("occupancy is all 0 or NaN: this utterance has no alignment to draw. Check its loss.")
    frames = frames[frames >= 0]
    labels = len(frames)
    if labels >= occupancy.shape[1] or (frames >= len(occupancy)).any():
        raise ValueError(
            f"frames has {labels} labels, up to frame {frames.max()}, which do not fit occupancy of shape "
            f"{occupancy.shape}. Pass both for the same utterance."
        )
    if tokens is not None and len(tokens) < labels:
        raise ValueError(f"tokens has {len(tokens)} names, but the utterance has {labels} labels. Name each label.")
    length = max(np.flatnonzero(occupancy.any(axis=1))[-1], frames.max(initial=0)) + 1

    if ax is None:
        try:
            from matplotlib import pyplot
        except ImportError:
            raise ImportError("plot_alignment needs matplotlib: pip install matplotlib") from None
        _, ax = pyplot.subplots(figsize=(9, min(2 + 0.13 * labels, 16)), layout="constrained")
    image = ax.imshow(occupancy[:length, : labels + 1].T, origin="lower", aspect="auto", cmap="Blues", vmin=0, vmax=1)
    ax.figure.colorbar(image, ax=ax, label="occupancy")
    # A label carries the path from one row to the next, so its mark and its name lie between the two.
    between = np.arange(labels) + 0.5
    ax.step(
        [0, *frames, length - 1],
        [*range(labels + 1), labels],
        where="post",
        color="tab:orange",
        label="best path",
    )
    ax.plot(frames, between, "o", color="tab:red", markersize=3, label="label emitted")
    if tokens is not None:
        listed = tokens.tolist() if hasattr(tokens, "tolist") else tokens
        names = [str(token).replace(" ", "\N{OPEN BOX}") for token in listed[:labels]]
        ax.set_yticks(between, names, fontsize=8, parse_math=False)
    ax.set(xlabel="frame", ylabel="label")
    ax.legend(loc="upper left")
    return ax


def _on_host(name: str, array: Any) -> Any:
    if hasattr(array, "detach"):
        array = array.detach().cpu()
    if dlpack.gpu_of(name, array) is None:
        return dlpack.to_numpy(name, array)
    with calls.entered(name, array) as backend:
        return backend.device.to_host(backend.device.adopt(name, array))
