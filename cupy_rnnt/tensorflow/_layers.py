"""The loss as a Keras layer."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any

import tensorflow as tf

from cupy_rnnt._core.interfaces import AnyArray
from cupy_rnnt._core.options import CHECKS, Topology, parse_options
from cupy_rnnt._topology import TDT, MultiBlank
from cupy_rnnt.tensorflow._added_loss import LayerCall, inform_models_of, require_weights_kept
from cupy_rnnt.tensorflow._functional import rnnt_loss
from cupy_rnnt.tensorflow._keras_versions import require_supported_keras
from cupy_rnnt.tensorflow._recomputing import is_recomputed

_TOPOLOGIES = {kind.__name__: kind for kind in (TDT, MultiBlank)}
_KEYWORDS = [name for name in inspect.signature(rnnt_loss).parameters if name in CHECKS]


@tf.keras.utils.register_keras_serializable("cupy_rnnt")
class RNNTLoss(tf.keras.layers.Layer):
    """Returns :func:`rnnt_loss`, and adds it to the model's losses: with ``reduction="none"``, its mean.

    The added loss follows the ``sample_weight`` of ``fit`` and ``evaluate``.

    It is a layer because Keras asks layers, and not losses, whether XLA may be used, and casts a loss's arguments.
    """

    def __init__(
        self,
        *,
        blank: int,
        reduction: str = "mean",
        from_log_probs: bool = False,
        zero_infinity: bool = False,
        check: bool = True,
        topology: Topology = "regular",
        fastemit_lambda: float = 0.0,
        delay_penalty: float = 0.0,
        clamp: float | None = None,
        **layer_arguments: Any,
    ) -> None:
        given = locals()
        require_supported_keras()
        super().__init__(**{**layer_arguments, "autocast": False})
        self.supports_jit = False
        for name in _KEYWORDS:
            setattr(self, name, given[name])
        parse_options(**self._keywords())
        inform_models_of(RNNTLoss)
        require_weights_kept()

    def _keywords(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _KEYWORDS}

    def call(
        self,
        logits: AnyArray,
        targets: AnyArray,
        logit_lengths: AnyArray,
        target_lengths: AnyArray,
        band_starts: AnyArray | None = None,
    ) -> tf.Tensor:
        if is_recomputed():
            raise ValueError(
                f"The layer {self.name} runs under tf.recompute_grad or a RematScope, where an added loss has no "
                "gradient. Make it, and the layers and the model that hold it, outside the scope, or call rnnt_loss."
            )
        each: dict[str, Any] = self._keywords() | {"reduction": "none"}
        losses = rnnt_loss(logits, targets, logit_lengths, target_lengths, band_starts=band_starts, **each)
        call = LayerCall(self.name, losses, target_lengths, self.reduction, self.zero_infinity)
        self.add_loss(call.added())
        return call.result

    def compute_mask(self, *_: Any, **__: Any) -> None:
        """The lengths say what is padding. Keras would warn that a mask is lost here."""

    def get_config(self) -> dict[str, Any]:
        config = {**super().get_config(), **self._keywords()}
        if not isinstance(self.topology, str):
            config["topology"] = {"kind": type(self.topology).__name__, **dataclasses.asdict(self.topology)}
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> RNNTLoss:
        if isinstance(config["topology"], dict):
            fields = dict(config["topology"])
            config = {**config, "topology": _TOPOLOGIES[fields.pop("kind")](**fields)}
        return cls(**config)
