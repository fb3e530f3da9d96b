"""Gradient accumulation under transformers' ``Trainer``, with the loss and gradient of the one larger batch.

``Trainer`` averages the losses of a step's batches, or passes a count of tokens that includes a transducer's padding.
Neither gives a mean over unequal batches. So each batch is told the size of the others, and weighs its own loss.
"""

from __future__ import annotations

import functools
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Step:
    """The totals of all the batches, on all devices, whose losses ``Trainer`` averages into one step."""

    batches: int
    utterances: int
    labels: int

    def share(self, reduction: str, label_counts: Tensor) -> Tensor:
        """The factor for one batch's loss that makes that average the loss of them all together."""
        if reduction == "mean_volume":
            return self.batches * label_counts.sum().clamp(min=1).float() / max(self.labels, 1)
        return torch.tensor(self.batches * (1.0 if reduction == "sum" else len(label_counts) / self.utterances))


class Declined:
    """A model's ``accepts_loss_kwargs``, which each new ``Trainer`` reads. It would take ``**kwargs`` for a yes."""

    def __get__(self, model: Any, owner: Any = None) -> bool:
        prepare_trainers()
        return False


def prepare_trainers() -> None:
    """``Trainer`` is slow to import, and is left alone in a program that has not."""
    if trainer_class := getattr(sys.modules.get("transformers.trainer"), "Trainer", None):
        _wrap(trainer_class)


@functools.cache
def _wrap(trainer_class: Any) -> None:
    """It has no hook for a step's batches. Those of any other model pass through unchanged."""
    original = trainer_class.get_batch_samples

    @functools.wraps(original)
    def get_batch_samples(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        batches, count = original(trainer, *args, **kwargs)
        count_labels = getattr(trainer.model, "transducer_label_counts", None)  # peft and FSDP pass the name on.
        if not count_labels or trainer.compute_loss_func or not batches or any("labels" not in b for b in batches):
            return batches, count
        step = _totals(trainer, [count_labels(batch["labels"]) for batch in batches])
        if step.batches > 1:
            batches = [type(batch)({**batch, "accumulated": step}) for batch in batches]
        return batches, None  # With no count, Trainer takes the plain average.

    trainer_class.get_batch_samples = get_batch_samples


def _totals(trainer: Any, label_counts: list[Tensor]) -> Step:
    arguments = trainer.args
    # DataParallel cuts each batch into as many again.
    batches = sum(len(counts.chunk(max(arguments.n_gpu, 1))) for counts in label_counts)
    every = torch.cat(label_counts)
    totals = torch.tensor([batches, len(every), int(every.sum())])
    if arguments.world_size > 1 and arguments.average_tokens_across_devices:
        totals = trainer.accelerator.reduce(totals.to(arguments.device), "sum")
    return Step(*totals.tolist())
