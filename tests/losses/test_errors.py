"""Bad input is refused with a message that names the argument, the utterance, the numbers and the fix."""

import sys

import numpy as np
import pytest
import torch

import cupy_rnnt
from cupy_rnnt import TDT, MultiBlank
from cupy_rnnt._cuda import driver
from support.expectations import in_layout, ragged_batch

BATCH = LOGITS, TARGETS, FRAMES, COUNTS = ragged_batch()  # [3, 5, 4, 7], lengths [5, 4, 3] and [3, 1, 2].
PACKED = in_layout(BATCH, "packed")[0].logits  # 37 rows.
STARTS = np.zeros((3, 5), int)


def changed(array, index, value):
    array = array.astype(np.int64)
    array[index] = value
    return array


def refusal(function, error, changes):
    """The message with which a function refuses the batch after these changes."""
    keywords = {**BATCH._asdict(), "blank": 0, **changes}
    with pytest.raises(error) as caught:
        function(*[keywords.pop(field) for field in BATCH._fields], **keywords)
    return str(caught.value)


def assert_mentions(message, phrases):
    assert not [phrase for phrase in phrases if phrase not in message], message


def cases(table):
    return pytest.mark.parametrize(("changes", "phrases"), table.values(), ids=table)


WRONG_VALUES = {
    "label too large": (
        {"targets": changed(TARGETS, (2, 1), 7)},
        ["targets[2, 1] is 7", "utterance 2", "7 token classes", "[0, 6]", "vocabulary"],
    ),
    "padding counted as a label": (
        {"targets": changed(TARGETS, (1, 0), -100)},
        ["targets[1, 0] is -100", "utterance 1", "[0, 6]", "target_lengths", "padding"],
    ),
    "label valid in its low bits": ({"targets": changed(TARGETS, (0, 2), 2**32 + 1)}, ["targets[0, 2] is 4294967297"]),
    "too many frames": (
        {"logit_lengths": changed(FRAMES, 1, 20)},
        ["logit_lengths[1] is 20", "utterance 1", "5 frames", "subsampling"],
    ),
    "one frame too many": ({"logit_lengths": changed(FRAMES, 2, 6)}, ["logit_lengths[2] is 6", "5 frames"]),
    "negative frames": ({"logit_lengths": changed(FRAMES, 2, -1)}, ["logit_lengths[2] is -1", "utterance 2"]),
    "negative count": ({"target_lengths": changed(COUNTS, 1, -3)}, ["target_lengths[1] is -3", "negative"]),
    "too many labels": (
        {"target_lengths": changed(COUNTS, 2, 4)},
        ["target_lengths[2] is 4", "utterance 2", "3 columns", "end symbol"],
    ),
    "third axis U": (
        {"logits": LOGITS[:, :, :3]},
        ["target_lengths[0] is 3", "utterance 0", "U + 1 = 4", "third axis of logits has 3", "start symbol"],
    ),
    "a band without its starts": ({"logits": LOGITS[:, :, :2]}, ["third axis of logits has 2", "band_starts"]),
    "third axis empty": ({"logits": LOGITS[:, :, :0]}, ["third axis of logits", "length 0", "U + 1"]),
    "swapped axes": ({"logits": LOGITS.swapaxes(1, 2)}, ["logit_lengths[0] is 5", "4 frames", "axes look swapped"]),
    "swapped lengths": (
        {"logit_lengths": COUNTS, "target_lengths": FRAMES},
        ["target_lengths[0] is 5", "logit_lengths and target_lengths look swapped"],
    ),
    "time first": ({"logits": LOGITS.swapaxes(0, 1)}, ["logits has 5 utterances", "targets has 3", "swap"]),
    "no batch axis": ({"logits": LOGITS[0]}, ["logits", "[B, T, U + 1, V]", "(5, 4, 7)", "add a batch axis"]),
    "five axes": ({"logits": LOGITS[None]}, ["logits", "[B, T, U + 1, V]", "(1, 3, 5, 4, 7)"]),
    "no classes": ({"logits": LOGITS[..., :0]}, ["last axis of logits", "length 0", "blank"]),
    "concatenated targets": ({"targets": TARGETS.ravel()}, ["targets", "[B, U]", "(9,)", "Pad"]),
    "ragged targets": ({"targets": [[1, 2, 3], [1], [1, 2]]}, ["targets", "different lengths", "Pad"]),
    "too few targets": ({"targets": TARGETS[:2]}, ["logits has 3", "targets has 2"]),
    "too few lengths": ({"logit_lengths": FRAMES[:2]}, ["logit_lengths", "(3,)", "(2,)", "per utterance"]),
    "a column of lengths": ({"target_lengths": COUNTS[:, None]}, ["target_lengths", "(3,)", "(3, 1)"]),
    "one length for all": ({"logit_lengths": 5}, ["logit_lengths", "(3,)", "()"]),
    "blank too large": ({"blank": 7}, ["blank is 7", "7 token classes", "[-7, 6]", "class for the blank"]),
    "blank too small": ({"blank": -8}, ["blank is -8", "[-7, 6]"]),
    "unknown topology": ({"topology": "tdt"}, ["topology", "'tdt'", "'modified'", "TDT(durations)"]),
    "topology as a class": ({"topology": TDT}, ["topology", "TDT(durations)"]),
    "a packed row short": ({"logits": PACKED[1:]}, ["36 rows", "= 37", "T_b * (U_b + 1)"]),
    "packed with padding": ({"logits": LOGITS.reshape(-1, 7)}, ["60 rows", "= 37", "no padding"]),
    "packed and unchecked": ({"logits": PACKED[1:], "check": False}, ["36 rows", "= 37"]),
    "packed band": ({"logits": PACKED, "band_starts": STARTS}, ["[B, T, S, V]", "band_starts", "(37, 7)"]),
    "whole ranges as starts": (
        {"band_starts": np.zeros((3, 5, 4), int)},
        ["band_starts", "(3, 5)", "(3, 5, 4)", "first label position"],
    ),
    "band below 0": (
        {"band_starts": changed(STARTS, (1, 3), -1)},
        ["band_starts[1, 3] is -1", "utterance 1", "frame 3", "[0, 3]", "choose_band_starts"],
    ),
    "band above U": ({"band_starts": changed(STARTS, (2, 0), 4)}, ["band_starts[2, 0] is 4", "[0, 3]"]),
    "no room for durations": ({"topology": TDT(range(7))}, ["last axis of logits", "length 7", "7 durations"]),
    "no room for big blanks": ({"topology": MultiBlank(range(2, 9)), "blank": -1}, ["length 7", "7 durations"]),
    "blank among the durations": (
        {"topology": TDT([1, 2]), "blank": 6},
        ["blank is 6", "5 token classes before the 2 durations", "blank=-1"],
    ),
    "label among the durations": (
        {"topology": TDT([1, 2]), "targets": changed(np.ones((3, 3)), (2, 1), 5)},
        ["targets[2, 1] is 5", "5 token classes"],
    ),
    "nothing below the blank": ({"topology": MultiBlank([2, 4])}, ["blank is 0", "2 big blanks", "blank=-1"]),
    "label is a big blank": (
        {"topology": MultiBlank([2, 4]), "blank": -1, "targets": changed(np.ones((3, 3)), (2, 1), 4)},
        ["targets[2, 1] is 4", "utterance 2", "big blank", "4 to 5"],
    ),
}
WRONG_TYPES = {
    "relative lengths": ({"logit_lengths": FRAMES / 5}, ["logit_lengths", "integers", "float64", "relative"]),
    "float counts": ({"target_lengths": [3.0, 1.0, 2.0]}, ["target_lengths", "integers", "float64"]),
    "float targets": ({"targets": TARGETS.astype(np.float32)}, ["targets", "integers", "float32", "Convert"]),
    "boolean targets": ({"targets": TARGETS > 0}, ["targets", "integers", "bool"]),
    "text as targets": ({"targets": ["one", "a", "to"]}, ["targets", "integers"]),
    "no lengths": ({"logit_lengths": None}, ["logit_lengths", "integers", "None"]),
    "float starts": ({"band_starts": STARTS * 1.0}, ["band_starts", "integers", "float64"]),
    "integer logits": ({"logits": LOGITS.astype(np.int32)}, ["logits", "float32", "int32"]),
    "complex logits": ({"logits": LOGITS.astype(np.complex64)}, ["logits", "float32", "complex64"]),
    "no logits": ({"logits": None}, ["logits"]),
    "float blank": ({"blank": 0.0}, ["blank", "integer", "0.0"]),
    "blank None": ({"blank": None}, ["blank", "integer", "None"]),
    "boolean blank": ({"blank": False}, ["blank", "integer", "False"]),
    "flag as text": ({"from_log_probs": "no"}, ["from_log_probs", "True or False", "'no'"]),
    "check None": ({"check": None}, ["check", "True or False"]),
    "penalty as text": ({"delay_penalty": "0.1"}, ["delay_penalty", "number", "'0.1'"]),
    "unknown keyword": ({"fused_log_softmax": True}, ["fused_log_softmax"]),
}
FUNCTIONS = ("rnnt_loss", "rnnt_loss_and_grad", "rnnt_align", "rnnt_occupancy")


@cases(WRONG_VALUES)
def test_wrong_values(backend, changes, phrases):
    for name in FUNCTIONS:
        assert_mentions(refusal(getattr(backend, name), ValueError, changes), phrases)


@cases(WRONG_TYPES)
def test_wrong_types(backend, changes, phrases):
    for name in FUNCTIONS:
        assert_mentions(refusal(getattr(backend, name), TypeError, changes), phrases)


@pytest.mark.parametrize("case", ["no batch axis", "too few lengths", "blank too large", "whole ranges as starts"])
def test_shapes_are_checked_even_with_check_false(backend, case):
    changes, phrases = WRONG_VALUES[case]
    assert_mentions(refusal(backend.rnnt_loss, ValueError, {**changes, "check": False}), phrases)


def test_blank_has_no_default(backend):
    for name in FUNCTIONS:
        with pytest.raises(TypeError, match="blank"):
            getattr(backend, name)(*BATCH)


@pytest.mark.parametrize("reduction", ["mean_batch", "Mean", None])
def test_an_unknown_reduction(backend, reduction):
    message = refusal(backend.rnnt_loss, ValueError, {"reduction": reduction})
    assert_mentions(message, ["reduction", repr(reduction), "'none'", "'sum'", "'mean'", "'token_mean'"])


@pytest.mark.parametrize("option", ["fastemit_lambda", "delay_penalty", "clamp"])
def test_negative_or_non_finite_options(backend, option):
    for value in (-1, -0.01, np.inf, -np.inf, np.nan):
        assert_mentions(refusal(backend.rnnt_loss, ValueError, {option: value}), [option, str(value), "turn it off"])


def test_a_clamp_of_zero(backend):
    assert_mentions(refusal(backend.rnnt_loss, ValueError, {"clamp": 0}), ["clamp", "positive", "clamp=None"])


@pytest.mark.parametrize("kind", [TDT, MultiBlank])
@pytest.mark.parametrize(
    ("arguments", "error", "phrases"),
    [
        (([2, -1],), ValueError, ["durations", "negative", "[2, -1]"]),
        (([2, 4, 2],), ValueError, ["durations", "distinct", "[2, 4, 2]"]),
        (([2, 2**31],), ValueError, ["durations", "2147483648"]),
        (([1.5, 2],), TypeError, ["durations", "integers", "1.5"]),
        (([True, 2],), TypeError, ["durations", "integers", "True"]),
        ((4,), TypeError, ["durations", "list", "4"]),
        (({1, 2},), TypeError, ["durations", "list"]),
        (([2], -0.1), ValueError, ["sigma", "-0.1"]),
        (([2], np.nan), ValueError, ["sigma", "nan"]),
        (([2], None), TypeError, ["sigma", "None"]),
    ],
)
def test_bad_durations_and_sigma(kind, arguments, error, phrases):
    with pytest.raises(error) as caught:
        kind(*arguments)
    assert_mentions(str(caught.value), phrases)


def test_a_big_blank_cannot_take_no_time():
    with pytest.raises(ValueError, match=r"MultiBlank durations.*\[1, .*\[0, 2\]"):
        MultiBlank([0, 2])


def test_tdt_needs_a_duration():
    with pytest.raises(ValueError, match="TDT durations is empty"):
        TDT([])


@pytest.mark.parametrize(
    ("changes", "error", "phrases"),
    [
        ({"grad_output": np.ones(2)}, ValueError, ["grad_output", "scalar", "(3,)", "(2,)"]),
        ({"grad_output": np.ones((3, 1))}, ValueError, ["grad_output", "(3,)", "(3, 1)"]),
        ({"grad_output": "1"}, TypeError, ["grad_output", "real numbers"]),
        ({"grad_output": 1j}, TypeError, ["grad_output", "real numbers"]),
        ({"out": np.empty((3, 5, 4, 8), np.float32)}, ValueError, ["out", "(3, 5, 4, 7)", "(3, 5, 4, 8)"]),
        ({"out": np.empty(LOGITS.shape, np.float16)}, TypeError, ["out", "float32", "float16"]),
        ({"out": np.empty(LOGITS.shape, np.int32)}, TypeError, ["out", "int32"]),
        ({"out": []}, TypeError, ["out", "array", "list"]),
        ({"out": np.broadcast_to(np.zeros(7, np.float32), LOGITS.shape)}, ValueError, ["out", "broadcast"]),
    ],
)
def test_bad_grad_output_and_out(array_backend, changes, error, phrases):
    assert_mentions(refusal(array_backend.rnnt_loss_and_grad, error, changes), phrases)


def test_an_out_that_partly_overlaps_the_logits(array_backend):
    values = np.concatenate([LOGITS, LOGITS[:1]])
    memory = array_backend.put(values.copy())
    with array_backend.active():
        changes = {"logits": memory[:3], "out": memory[1:]}
        message = refusal(array_backend.module.rnnt_loss_and_grad, ValueError, changes)
    assert_mentions(message, ["out overlaps logits", "out=logits"])
    np.testing.assert_array_equal(array_backend.get(memory), values)


@pytest.mark.parametrize("mistake", [{"grad_output": [1, 2]}, {"logit_lengths": [9, 9, 9]}], ids=str)
def test_a_refused_call_in_place_leaves_the_logits_alone(array_backend, mistake):
    logits = array_backend.put(LOGITS.copy())
    with array_backend.active():
        refusal(array_backend.module.rnnt_loss_and_grad, ValueError, {"logits": logits, "out": logits, **mistake})
    np.testing.assert_array_equal(array_backend.get(logits), LOGITS)


def test_an_out_that_numpy_cannot_write_as_it_is():
    frozen = LOGITS.copy()
    frozen.flags.writeable = False
    assert "read-only" in refusal(cupy_rnnt.rnnt_loss_and_grad, ValueError, {"out": frozen})
    swapped = LOGITS.astype(LOGITS.dtype.newbyteorder())
    assert "byte order" in refusal(cupy_rnnt.rnnt_loss_and_grad, TypeError, {"out": swapped})


def test_each_front_end_points_to_the_other():
    message = refusal(cupy_rnnt.rnnt_loss, TypeError, {"logits": torch.tensor(LOGITS, requires_grad=True)})
    assert_mentions(message, ["logits", "cupy_rnnt.torch", "detach"])
    assert_mentions(refusal(cupy_rnnt.torch.rnnt_loss, TypeError, {}), ["logits", "torch.Tensor", "ndarray", "NumPy"])


class Elsewhere:
    """Claims to be an array on a DLPack device, and cannot be read."""

    def __init__(self, kind, number):
        self.device = kind, number

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, **_):
        pytest.fail("read an array that is on the wrong device")


@pytest.mark.parametrize("argument", ["targets", "logit_lengths", "target_lengths", "grad_output", "out"])
def test_an_argument_on_another_gpu_than_the_logits(array_backend, argument):
    message = refusal(array_backend.rnnt_loss_and_grad, ValueError, {argument: Elsewhere(2, 5)})
    assert_mentions(message, [f"{argument} is on GPU 5", "GPU 0" if array_backend.device == "cuda" else "CPU", "same"])


def test_an_array_on_another_kind_of_accelerator():
    message = refusal(cupy_rnnt.rnnt_loss, ValueError, {"logits": Elsewhere(8, 0)})
    assert_mentions(message, ["logits", "type 8", "Copy it to the CPU"])


def test_a_gpu_array_without_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    driver.cupy.cache_clear()
    message = refusal(cupy_rnnt.rnnt_loss, RuntimeError, {"logits": Elsewhere(2, 0)})
    assert_mentions(message, ["CuPy", "ModuleNotFoundError", "pip install", "cuda12", "cuda13"])
