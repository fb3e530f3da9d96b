"""A CTC model's scores: its decoding and its best paths."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from cupy_rnnt.toolkits._aligner.model import GAP_PENALTY, BestPath, Heard, Section, SpeechModel
from cupy_rnnt.torch._functional import ctc_align

# The search sees log-probabilities below the floor fall only at this slope, and the labels' scores are mapped back.
# A model is surest in silence, so unspoken text would otherwise push into the speech beside it.
_FLOOR, _SLOPE = -8.0, 0.1


class CtcScores(SpeechModel):
    word_margin = 0.02  # CTC marks a sound at its peak, which comes after its start and before its end.

    def decode(self, encoded: Tensor, any_label: int, advance: Callable[[int], object]) -> list[Heard]:
        advance(encoded.shape[1])
        return self._best_labels(encoded)

    def decode_clips(self, clips: list[Tensor]) -> list[list[Heard]]:
        return [self._best_labels(clip) for clip in clips]

    def _best_labels(self, encoded: Tensor) -> list[Heard]:
        best = encoded[0].argmax(1).cpu()
        starts = (best != self.blank) & (best.diff(prepend=best.new_tensor([self.blank])) != 0)
        return list(map(Heard, starts.nonzero()[:, 0].tolist(), best[starts].tolist()))

    def best_paths(
        self, encoded: Tensor, labels: Tensor, gaps: Tensor, sections: Iterable[Section]
    ) -> Iterator[BestPath]:
        for section in sections:
            log_probs, targets = encoded[:, section.frames].float().log_softmax(-1), labels[:, section.labels]
            # Each label takes a frame, and so does the blank between two equal ones. Unspoken text has no frames of
            # its own, so those that it is left are repeated until it fits.
            needed = targets.shape[1] + int((targets.diff() == 0).sum())
            copies = math.ceil(needed / log_probs.shape[1])
            softened = torch.maximum(log_probs, _FLOOR + _SLOPE * (log_probs - _FLOOR)).repeat_interleave(copies, 1)
            best = ctc_align(
                softened,
                targets,
                [softened.shape[1]],
                [targets.shape[1]],
                blank=self.blank,
                from_log_probs=True,
                gaps=gaps[:, section.labels.start : section.labels.stop + 1],
                gap_penalty=GAP_PENALTY,
            )
            assert best.durations is not None and best.label_scores is not None
            starts, ends = best.frames[0] // copies, (best.frames + best.durations)[0] // copies
            scores = torch.minimum(best.label_scores, _FLOOR + (best.label_scores - _FLOOR) / _SLOPE)
            yield BestPath(float(best.scores), starts, ends - starts, scores[0])
