"""Calls that between them launch every kernel, and how their results compare with NumPy's in float64."""

from __future__ import annotations

import functools
import math
import os
import sys
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import numpy as np

import cupy_rnnt
from cupy_rnnt._core import kept
from cupy_rnnt._core.interfaces import HostArray

# Relative errors. In float16 a joiner's logits are rounded too, and not only the results.
_TOLERANCES = {"float32": 1e-4, "float16": 2e-2}
_TF32_TOLERANCE = 8 * 2.0**-11  # For a float32 joiner whose library rounds what it multiplies to 11 bits.


class Call(NamedTuple):
    title: str
    function: str  # Its name in every front end.
    floats: list[HostArray]
    transcripts: list[HostArray]
    options: dict[str, Any]

    @property
    def is_loss(self) -> bool:
        return self.function.endswith("_loss")

    @property
    def upstream(self) -> HostArray:
        """For a loss: another weight for each utterance, if it has several."""
        return np.array([1, 0.25] if self.options.get("reduction") == "none" else 1, np.float32)


Compute = Callable[[Call], list[HostArray]]  # The results, and for a loss then its gradients.


def parts_of(result: Any) -> list[Any]:
    if isinstance(result, cupy_rnnt.Alignment):
        return [result.frames, result.scores, result.durations, result.label_scores]
    return [part for item in result for part in parts_of(item)] if isinstance(result, tuple) else [result]


def with_arrays(call: Call, put: Callable[[Any], Any] = np.asarray) -> list[Any]:
    function = getattr(cupy_rnnt, call.function + "_and_grad" * call.is_loss)
    options = call.options | ({"grad_output": call.upstream} if call.is_loss else {})
    return parts_of(function(*map(put, (*call.floats, *call.transcripts)), blank=0, **options))


def _known() -> tuple[Call, list[HostArray]]:
    """Two frames and one label, over the classes (blank, label, other).

    There are two paths: the label first, with probability 0.3 * 0.6 * 0.8, and a blank first, with 0.5 * 0.7 * 0.8.
    """
    probabilities = np.array([[[[0.5, 0.3, 0.2], [0.6, 0.1, 0.3]], [[0.2, 0.7, 0.1], [0.8, 0.1, 0.1]]]])
    early, late = 0.144 / 0.424, 0.28 / 0.424
    weights = np.array([[[[late, early, 0], [early, 0, 0]], [[0, late, 0], [1, 0, 0]]]])
    logits, transcripts = np.log(probabilities).astype(np.float32) + 1, [np.array(x) for x in ([[1]], [2], [1])]
    grad = probabilities * weights.sum(axis=-1, keepdims=True) - weights
    return Call("a known loss", "rnnt_loss", [logits], transcripts, {}), [np.array(-math.log(0.424)), grad]


def _trained_joiner(rng: np.random.Generator) -> tuple[list[HostArray], list[HostArray]]:
    """Large enough for the screen, and sure enough of its alignment that the screen leaves most cells out."""
    frames, labels, classes, size = 96, 40, 136, 16
    targets, due = rng.integers(1, 5, (2, labels + 1)), np.arange(1, frames + 1) // 2
    encoder, predictor = (rng.normal(0, 0.3, (2, length, size)) for length in (frames, labels + 1))
    weight, bias = rng.normal(0, 0.1, (classes, size)), rng.normal(0, 0.1, classes)
    # Unit 0 lowers the blank where a label is due, and each of the next four raises one label where it comes next.
    encoder[..., 0], predictor[..., 0] = 4 * due.clip(max=[[labels], [labels - 7]]), -4 * np.arange(labels + 1) - 2
    predictor[..., 1:5] = np.where(targets[..., None] == np.arange(1, 5), 3, -3)
    weight[:5, :5], bias[:5] = np.diag([-4, 3, 3, 3, 3]), [7, 4, 4, 4, 4]
    lengths = np.array([frames, frames - 9]), np.array([labels, labels - 7])
    return [encoder, predictor, weight, bias], [targets[:, :-1].copy(), *lengths]


def _calls() -> Iterator[Call]:
    """More labels than a warp has threads, and rows that are not a whole number of vectors."""
    rng = np.random.default_rng(0)
    frames, labels, classes, size = 45, 34, 37, 24
    transcripts = [rng.integers(1, classes - 3, (2, labels)), np.array([frames, 20]), np.array([labels, 5])]
    logits = rng.standard_normal((2, frames, labels + 1, classes))
    sides = [logits[:, :, 0], logits[:, 1]]
    model = [*(side[..., :size] for side in sides), rng.normal(0, 0.3, (classes, size)), rng.standard_normal(classes)]
    each: dict[str, Any] = {"reduction": "none"}
    yield Call("the loss", "rnnt_loss", [logits], transcripts, each)
    yield Call("TDT", "rnnt_loss", [logits], transcripts, each | {"topology": cupy_rnnt.TDT([0, 1, 2])})
    yield Call("CTC", "ctc_loss", sides[:1], transcripts, each)
    yield Call("alignment", "rnnt_align", [logits], transcripts, {})
    long = [transcripts[0], 7 * transcripts[1], transcripts[2]]  # More frames than one stretch has.
    yield Call("CTC alignment", "ctc_align", [logits[:, :, :7].reshape(2, -1, classes)], long, {})
    yield Call("occupancy", "rnnt_occupancy", [logits], transcripts, {})
    yield Call("the additive joiner", "additive_rnnt_loss", sides, transcripts, each)
    each = each | {"activation": "tanh"}
    yield Call("the fused joiner", "joint_rnnt_loss", model, transcripts, each | {"dropout": 0.1, "seed": 1})
    band = {"band_starts": np.arange(frames) * [[labels - 3], [2]] // [[frames - 1], [19]], "band_width": 4}
    wide = [np.resize(model[2], (kept.FEWEST_CLASSES, size)), np.resize(model[3], kept.FEWEST_CLASSES)]
    yield Call("a band, with kept logits", "joint_rnnt_loss", [*model[:2], *wide], transcripts, each | band)
    trained = _trained_joiner(rng)
    yield Call("a trained joiner", "joint_rnnt_loss", *trained, each)
    yield Call("a trained joiner's alignment", "joint_rnnt_align", *trained, {"activation": "tanh"})
    yield Call("a trained joiner's occupancy", "joint_rnnt_occupancy", *trained, {"activation": "tanh"})


@functools.cache
def _rounded(dtype: str) -> list[tuple[Call, list[HostArray]]]:
    calls = [
        call._replace(title=f"{call.title} in {dtype}", floats=[array.astype(dtype, "C") for array in call.floats])
        for call in _calls()
    ]
    return [(call, with_arrays(call._replace(floats=[x.astype(np.float64) for x in call.floats]))) for call in calls]


def allows_tf32() -> bool:
    if any(os.environ.get(name, "") not in ("", "0") for name in ("CUPY_TF32", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE")):
        return True
    matmul = sys.modules["torch"].backends.cuda.matmul if sys.modules.get("torch") else None
    # The older flag raises once the newer setting has been used.
    return bool(
        matmul and (matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32)
    )


def multiplies_in_tf32(compute: Compute) -> bool:
    """Whether the fused loss is blind to a change in its weights that is too small for TF32, but not for float32."""
    rng = np.random.default_rng(0)
    sides = [rng.standard_normal((1, rows, 64), np.float32) for rows in (32, 8)]
    weight = rng.standard_normal((64, 64)).astype(np.float16).astype(np.float32)
    transcripts = [rng.integers(1, 64, (1, 7)), np.array([32]), np.array([7])]
    first, second = (
        compute(Call("", "joint_rnnt_loss", [*sides, nudged, weight[0]], transcripts, {"activation": "tanh"}))[0]
        for nudged in (weight, weight * np.float32(1 + 2.0**-12))
    )
    return bool(first == second)


def _comparable(call: Call, results: list[HostArray]) -> list[HostArray]:
    """Rounding decides whether a cell at the threshold is listed, so a list of cells is spread over its lattice."""
    if call.function != "joint_rnnt_occupancy":
        return results
    (cells, occupancy), (encoder, predictor) = results, call.floats[:2]
    lattice = np.zeros((*encoder.shape[:2], predictor.shape[1]))
    lattice[tuple(cells.T)] = occupancy
    return [lattice]


def _fault(compute: Compute, call: Call, expected: list[HostArray], tf32: bool = False) -> str | None:
    tolerance = _TOLERANCES[call.floats[0].dtype.name]
    if tf32 and call.function.startswith("joint_"):
        tolerance = max(tolerance, _TF32_TOLERANCE)
    pairs = zip(_comparable(call, compute(call)), _comparable(call, expected), strict=True)
    for number, (found, true) in enumerate(pairs):
        error = np.linalg.norm(found - true) / np.linalg.norm(true)
        if not error <= (tolerance if true.dtype.kind == "f" else 0):
            return f"{call.title}: {'a gradient' if call.is_loss and number else 'the result'} is off by {error:.1e}"
    return None


def faults(compute: Compute, offered: Container[str] = cupy_rnnt.__all__) -> list[str]:
    """Check the functions that are ``offered``. An error ends it, since a device is seldom of use after one."""
    found = []
    try:
        if fault := _fault(compute, *_known()):
            found.append(fault)
        tf32 = allows_tf32() or multiplies_in_tf32(compute)  # cuBLAS chooses by shape, so one trial may miss it.
        for dtype in _TOLERANCES:
            pairs = [(call, expected) for call, expected in _rounded(dtype) if call.function in offered]
            found += filter(None, (_fault(compute, *pair, tf32) for pair in pairs))
    except Exception as error:
        found.append(f"{type(error).__name__}: {error}")
    return found
