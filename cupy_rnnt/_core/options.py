"""Every option, once: its name, its plain type, the check that makes it plain, and its default."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, get_type_hints

from cupy_rnnt._core.activations import ACTIVATIONS
from cupy_rnnt._core.graph import Graph, graph_of
from cupy_rnnt._core.scalars import flag, is_integer, non_negative, one_of, positive_integer
from cupy_rnnt._topology import TDT, MultiBlank

Topology = str | TDT | MultiBlank

REDUCTIONS = ("none", "sum", "mean", "token_mean")


def _blank(name: str, value: int) -> int:
    if not is_integer(value):
        raise TypeError(f"{name} must be an integer, the blank's class (-1 for the last); got {value!r}.")
    return int(value)


def _reduction(name: str, value: str) -> str:
    return one_of(name, value, REDUCTIONS)


def _topology(name: str, value: Topology) -> str:
    if isinstance(value, (TDT, MultiBlank)):
        return "tdt" if isinstance(value, TDT) else "multiblank"
    return one_of(name, value, ("regular", "modified", "constrained"), ", TDT(durations) or MultiBlank(durations)")


def _clamp(name: str, value: float | None) -> float:
    if value is not None and non_negative(name, value) == 0:
        raise ValueError(f"{name} must be positive; got {value}. Pass {name}=None to turn it off.")
    return 0.0 if value is None else float(value)


def _activation(name: str, value: str) -> str:
    return one_of(name, value, tuple(ACTIVATIONS))


def _probability(name: str, value: float) -> float:
    if non_negative(name, value) >= 1:
        raise ValueError(f"{name} is a probability, and must lie in [0, 1); got {value}.")
    return float(value)


def _threshold(name: str, value: float | None) -> float:
    return -1.0 if value is None else _probability(name, value)


def _size(name: str, value: int | None) -> int:
    return 0 if value is None else positive_integer(name, value)


class Options(NamedTuple):
    """A call's options. They are only numbers, strings and lists, so that a framework's operator can take them.

    A field with a check is a public keyword.
    """

    blank: Annotated[int, _blank] = 0
    reduction: Annotated[str, _reduction] = "mean"
    from_log_probs: Annotated[bool, flag] = False
    zero_infinity: Annotated[bool, flag] = False
    check: Annotated[bool, flag] = True
    topology: Annotated[str, _topology] = "regular"  # Or one of the private tables of graph.py.
    durations: Sequence[int] = ()
    sigma: float = 0.0
    fastemit_lambda: Annotated[float, non_negative] = 0.0
    delay_penalty: Annotated[float, non_negative] = 0.0
    clamp: Annotated[float, _clamp] = 0.0  # 0 for none.
    activation: Annotated[str, _activation] = "identity"
    dropout: Annotated[float, _probability] = 0.0
    band_width: Annotated[int, _size] = 0  # 0 for no band.
    min_occupancy: Annotated[float, _threshold] = -1.0  # Negative for the type's default.
    chunk_bytes: Annotated[int, _size] = 0  # 0 for the device's default.
    autocast: str = ""  # The type that the framework asks of the matmuls, if any.
    save: bool = False  # Whether a backward pass may follow.
    wanted: Sequence[bool] = (True,) * 4  # Which of the fused joiner's gradients to compute.
    duration_count: int = 0  # All that the gradient of stored logits knows of the topology.
    overwrite: bool = False  # Whether that gradient goes into a buffer of the caller's.
    result_dtype: str = ""  # The type of the results and of a row's arithmetic, if the inputs' does not set it.
    normalised: bool = False  # Whether the scores of from_log_probs are known to be log-probabilities.
    copy_dropout: float = 0.0  # For an adapter with a dropout of its own: see _core/joiner.py.
    gap_penalty: Annotated[float, non_negative] = 0.0
    piece_frames: Annotated[int, _size] = 0  # 0 for the whole lattice.
    keeps_logits: bool = False  # See _core/kept.py. A program saved without it has its results' sizes recorded so.

    def graph(self) -> Graph:
        return graph_of(self.topology, tuple(self.durations))


_FIELDS = Options._fields
TYPES = get_type_hints(Options)
CHECKS = {
    name: hint.__metadata__[0]
    for name, hint in get_type_hints(Options, include_extras=True).items()
    if hasattr(hint, "__metadata__")
}
# The released operators take the first two runs of options, in this order. A new option goes at the end of the
# table, and so at the end of every operator's schema, with its default.
LOSS_OPTIONS = _FIELDS[: _FIELDS.index("activation")]
JOINER_OPTIONS = _FIELDS[_FIELDS.index("activation") : _FIELDS.index("save")]
LATER_OPTIONS = _FIELDS[_FIELDS.index("overwrite") + 1 :]


def parse_options(**given: Any) -> Options:
    """Check public keywords."""
    plain = {name: CHECKS[name](name, value) for name, value in given.items()}
    topology = given.get("topology")
    if isinstance(topology, (TDT, MultiBlank)):
        plain["durations"], plain["sigma"] = topology.durations, topology.sigma
    plain["keeps_logits"] = True
    return plain_options(plain)


def plain_options(plain: dict[str, Any]) -> Options:
    if plain.get("topology") == "tdt":
        plain["duration_count"] = len(plain["durations"])
    return Options(**plain)


def changed(options: Options, **fields: Any) -> Options:
    """``_replace``, in a form that PyTorch 2.8 can compile. Its result is not checked."""
    return Options(*[fields.get(name, getattr(options, name)) for name in _FIELDS])


def emission_options(options: Options, loss_dtype: str) -> Options:
    """The options with which the ordinary loss reads the additive joiner's emissions, which are float64."""
    blank = 1 + (len(options.durations) if options.topology == "multiblank" else 0)
    return changed(options, blank=blank, from_log_probs=True, normalised=True, check=False, result_dtype=loss_dtype)


def parse_seed(seed: int) -> int:
    """Return the seed as a signed 64-bit number with the same bits."""
    if not is_integer(seed):
        raise TypeError(f"seed must be an integer or None; got {seed!r}.")
    if not -(2**63) <= seed < 2**64:
        raise ValueError(f"seed must fit in 64 bits; got {seed}.")
    return int(seed) - 2**64 if seed >= 2**63 else int(seed)
