"""The PyTorch binding of warp-ctc, with the ``reduce`` of ESPnet's fork."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from cupy_rnnt.compat._shared import pad_labels, per_length
from cupy_rnnt.torch._functional import Integers, as_tensor, ctc_loss, require_tensors

__all__ = ["CTCLoss"]


class CTCLoss(nn.Module):
    """CTC on time-major logits [T, B, V] and concatenated labels.

    The result has shape (1,): the sum of the losses, divided by the number of frames in the batch if
    ``length_average``, else by B if ``size_average``. With ``reduce=False`` it is the losses themselves, [B, 1].
    """

    def __init__(
        self, blank: int = 0, size_average: bool = False, length_average: bool = False, reduce: bool = True
    ) -> None:
        super().__init__()
        self.blank = blank
        self.size_average = size_average
        self.length_average = length_average
        self.reduce = reduce

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An older pickle lacks ``reduce``."""
        super().__setstate__({"reduce": True, **state})  # type: ignore[no-untyped-call]

    def forward(self, acts: Tensor, labels: Integers, act_lens: Integers, label_lens: Integers) -> Tensor:
        require_tensors(acts=acts)
        frames = as_tensor("act_lens", act_lens)
        if acts.dim() != 3 or acts.shape[1] != frames.numel():
            raise ValueError(
                f"acts must be [T, B, V], time first, and act_lens has B = {frames.numel()}; "
                f"got shape {tuple(acts.shape)}."
            )
        batch = acts.transpose(0, 1), pad_labels(labels, label_lens), frames, label_lens
        if not self.reduce:
            return ctc_loss(*batch, blank=self.blank, reduction="none")[:, None]
        reduction = "mean" if self.size_average and not self.length_average else "sum"
        loss = ctc_loss(*batch, blank=self.blank, reduction=reduction)
        return (per_length(loss, frames.sum()) if self.length_average else loss)[None]
