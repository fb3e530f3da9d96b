"""Gradient accumulation under transformers' ``Trainer``, with the loss and gradient of the one larger batch.

``Trainer`` averages the losses of a step's batches, or passes a count of tokens that includes a transducer's padding.
Neither gives a mean over unequal batches. So each batch's loss is weighed by its share of the step's totals.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Step:
    """The totals of all the batches, in all processes, whose losses ``Trainer`` averages into one step."""

    batches: int
    utterances: int
    labels: int
    replicas: int = 1  # Among which ``DataParallel`` cuts the present batch. Their losses are averaged too.


_STEP: contextvars.ContextVar[Step | None] = contextvars.ContextVar("step", default=None)


@contextlib.contextmanager
def within(step: Step | None) -> Iterator[None]:
    token = _STEP.set(step)
    try:
        yield
    finally:
        _STEP.reset(token)


def step_of_replica() -> Step | None:
    """The present step as one of ``DataParallel``'s replicas needs it, in a thread that cannot see this one's."""
    step = _STEP.get()
    return step and replace(step, batches=step.batches * step.replicas)


def weighed(loss: Tensor, reduction: str, label_counts: Tensor) -> Tensor:
    """Within a ``Trainer``'s step, scale a loss so that its average over the batches is the loss of them together."""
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
    """Wrap ``Trainer.train``, if the program has imported that class. It is slow to import."""
    if trainer_class := getattr(sys.modules.get("transformers.trainer"), "Trainer", None):
        _wrap(trainer_class)


@functools.cache
def _wrap(trainer_class: Any) -> None:
    """Watch two methods while a trainer trains. They are wrapped on the instance, so a subclass's own count too."""
    original = trainer_class.train

    @functools.wraps(original)
    def train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        wrappers = _watching(trainer)
        replaced = {name: vars(trainer)[name] for name in wrappers if name in vars(trainer)}
        vars(trainer).update(wrappers)
        try:
            return original(trainer, *args, **kwargs)
        finally:
            for name in wrappers:
                vars(trainer).pop(name, None)
            vars(trainer).update(replaced)

    trainer_class.train = train


def _watching(trainer: Any) -> dict[str, Callable[..., Any]]:
    """Make the wrappers, since ``Trainer`` has no hook for a step's batches. They leave any other model alone."""
    gather, train = trainer.get_batch_samples, trainer.training_step
    steps: list[Step] = []  # One for each batch that is still to come.

    @functools.wraps(gather)
    def get_batch_samples(*args: Any, **kwargs: Any) -> Any:
        batches, count = gather(*args, **kwargs)
        steps.clear()
        count_labels = getattr(trainer.model, "transducer_label_counts", None)  # peft and FSDP pass the name on.
        if not count_labels or trainer.compute_loss_func or not batches or any("labels" not in b for b in batches):
            return batches, count
        label_counts = [count_labels(batch["labels"]) for batch in batches]
        totals, devices = _totals(trainer, label_counts), max(trainer.args.n_gpu, 1)
        steps.extend(replace(totals, replicas=len(counts.chunk(devices))) for counts in label_counts)
        return batches, None  # With no count, Trainer takes the plain average.

    @functools.wraps(train)
    def training_step(*args: Any, **kwargs: Any) -> Any:
        with within(steps.pop(0) if steps else None):
            return train(*args, **kwargs)

    return {"get_batch_samples": get_batch_samples, "training_step": training_step}


def _totals(trainer: Any, label_counts: list[Tensor]) -> Step:
    arguments = trainer.args
    every = torch.cat(label_counts)
    totals = torch.tensor([len(label_counts), len(every), int(every.sum())])
    if arguments.world_size > 1 and arguments.average_tokens_across_devices:
        totals = trainer.accelerator.reduce(totals.to(arguments.device), "sum")
    return Step(*totals.tolist())
