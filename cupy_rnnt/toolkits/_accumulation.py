"""Gradient accumulation under transformers' ``Trainer``, with the loss and gradient of the one larger batch.

``Trainer`` averages the losses of a step's batches, or passes a count of tokens that includes a transducer's padding.
Neither gives a mean over unequal batches. So each batch's loss is weighed by its share of the step's totals.
"""

from __future__ import annotations

import contextvars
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


_STEP: contextvars.ContextVar[Step | None] = contextvars.ContextVar("step", default=None)


def weighed(loss: Tensor, reduction: str, label_counts: Tensor) -> Tensor:
    """Within a ``Trainer``'s step, the loss whose average over the batches is the loss of them all together."""
    step = _STEP.get()
    if step is None or step.batches == 1 or loss.dim():
        return loss
    if reduction == "mean_volume":
        return loss * (step.batches * label_counts.sum().clamp(min=1).to(loss) / max(step.labels, 1))
    return loss * (step.batches * (1 if reduction == "sum" else len(label_counts) / step.utterances))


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
    """It has no hook for a step's batches. Any other model passes through unchanged."""
    gather, train = trainer_class.get_batch_samples, trainer_class.training_step

    @functools.wraps(gather)
    def get_batch_samples(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        batches, count = gather(trainer, *args, **kwargs)
        count_labels = getattr(trainer.model, "transducer_label_counts", None)  # peft and FSDP pass the name on.
        if not count_labels or trainer.compute_loss_func or not batches or any("labels" not in b for b in batches):
            return batches, count
        step = _totals(trainer, [count_labels(batch["labels"]) for batch in batches])
        trainer.transducer_steps = [step] * len(batches)
        return batches, None  # With no count, Trainer takes the plain average.

    @functools.wraps(train)
    def training_step(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        steps = getattr(trainer, "transducer_steps", None)
        token = _STEP.set(steps.pop() if steps else None)
        try:
            return train(trainer, *args, **kwargs)
        finally:
            _STEP.reset(token)

    trainer_class.get_batch_samples, trainer_class.training_step = get_batch_samples, training_step


def _totals(trainer: Any, label_counts: list[Tensor]) -> Step:
    arguments = trainer.args
    every = torch.cat(label_counts)
    totals = torch.tensor([len(label_counts), len(every), int(every.sum())])
    if arguments.world_size > 1 and arguments.average_tokens_across_devices:
        totals = trainer.accelerator.reduce(totals.to(arguments.device), "sum")
    return Step(*totals.tolist())
