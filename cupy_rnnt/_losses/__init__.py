"""The operations, written once for all backends and front ends. Users' pickles name this module."""

from __future__ import annotations

from dataclasses import dataclass

from cupy_rnnt._core.interfaces import AnyArray


@dataclass(frozen=True)
class Alignment:
    """The best path of each utterance.

    Attributes
    ----------
    frames : [B, U] int64 array
        The frame at which each label is emitted, or for CTC where its run starts; -1 in padding and for an
        utterance with no path.
    scores : [B] array
        The path's log-probability; -inf with no path.
    durations : [B, U] int64 array
        The frames that each label's arc consumes, or for CTC the length of its run; -1 where ``frames`` is. It is None
        in an alignment that was made or pickled without it.
    label_scores : [B, U] array
        Each label's token log-probability on the path, or for CTC the mean over its run; 0 in padding. The labels of
        an utterance with no path have its score. It is None in an alignment that was made or pickled without it.
    """

    frames: AnyArray
    scores: AnyArray
    durations: AnyArray | None = None
    label_scores: AnyArray | None = None
