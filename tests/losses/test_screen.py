"""The screen scores few cells, and changes no result."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import cupy_rnnt
from cupy_rnnt._losses import screening
from cupy_rnnt.torch import _devices, _operators
from support import screen
from support.front_ends import EmulatedTensors, emulated_launch, on_emulator
from support.joint_reference import (
    ACTIVATIONS,
    TOPOLOGIES,
    Joint,
    assert_agree,
    bits,
    padding,
    random_joint,
    trained_joint,
    unfused,
    with_a_roadblock,
)
from support.reference import relative_error
from support.screen import live_cells, rounds_of_scoring

TANH = {"blank": -1, "activation": "tanh"}


@pytest.fixture
def forced():
    with screen.forced():
        yield


def fused(backend, joint, **options):
    """The loss and gradients, and the rounds of scoring."""
    with rounds_of_scoring() as rounds:
        return backend.joint_rnnt_loss_and_grad(*joint, **{**TANH, "reduction": "none", **options}), rounds


def unscreened(joint, **options):
    """float64 scores every cell. The other tests compare that with the enumeration of paths."""
    return cupy_rnnt.joint_rnnt_loss_and_grad(*joint.astype("f8"), **{**TANH, "reduction": "none", **options})


def test_by_default_a_trained_model_is_certified_at_once_on_a_few_cells(backend):
    joint = trained_joint(classes=130, margin=12)
    result, (scored,) = fused(backend, joint)
    assert all(0 < count < live / 3 for count, live in zip(scored, live_cells(joint), strict=True))
    assert_agree(result, unfused(joint, **TANH, long=True))
    assert bits(fused(backend, joint)[0]) == bits(result)
    alone = backend.joint_rnnt_loss(*joint, **TANH, reduction="none")
    assert alone.tobytes() == result[0].tobytes()


@pytest.mark.parametrize(
    ("change", "options"),
    [({"dtype": "f8"}, {}), ({}, {"min_occupancy": 9e-9}), ({"classes": 127}, {}), ({"labels": (22, 20)}, {})],
    ids=["float64", "min_occupancy", "few classes", "few labels"],
)
def test_what_turns_it_off(backend, change, options):
    joint = trained_joint(**{"classes": 130, "margin": 12, **change})
    assert fused(backend, joint, **options)[1] == [live_cells(joint)]


@pytest.mark.parametrize(("dtype", "mask"), [("f2", -65504), ("f4", -1e30), ("f4", np.finfo("f4").min)])
def test_a_class_masked_by_a_finite_bias_leaves_it_on(backend, dtype, mask):
    joint = trained_joint(classes=130, margin=12, dtype=dtype)
    joint.bias[100] = mask
    (loss, _), rounds = fused(backend, joint)
    assert np.sum(rounds) < sum(live_cells(joint)) / 3
    np.testing.assert_allclose(loss, fused(backend, joint, min_occupancy=0)[0][0], rtol=2e-6)


def test_an_untrained_model_is_scored_in_one_round(backend, forced):
    joint = random_joint((20, 15), (12, 14))
    result, rounds = fused(backend, joint)
    assert rounds == [live_cells(joint)]
    assert_agree(result, unscreened(joint))


@pytest.mark.parametrize("topology", TOPOLOGIES.values(), ids=TOPOLOGIES)
@pytest.mark.parametrize("seed", range(4))
def test_any_topology_options_mask_and_dropout(backend, forced, topology, seed):
    rng = np.random.default_rng([seed, list(TOPOLOGIES.values()).index(topology)])
    labels = rng.integers(24, 40, 2)
    frames = labels + rng.integers(8, 40, 2)
    size = int(rng.integers(3, 70))
    joint = trained_joint((*frames, 0), (*labels, 3), size=size, topology=topology, margin=16, seed=seed)
    joint = with_a_roadblock(joint, slice(9, 11), slice(4, 9), rng.uniform(0, 90))
    choices = {"fastemit_lambda": 0.1, "delay_penalty": 0.02, "clamp": 0.3, "dropout": 0.02, "chunk_bytes": 20_000}
    options = {name: value for name, value in choices.items() if rng.random() < 0.5}
    options |= {"topology": topology, "seed": seed, "zero_infinity": True, "grad_output": rng.normal(size=3)}
    if seed % 2:
        joint.bias[0] = -np.inf
    if seed >= 2:
        due = joint.encoder_out[..., 0] // 4
        options |= {"band_starts": np.clip(due - 13, 0, None).astype(int), "band_width": 27}
    expected = unscreened(joint, **options)
    for array, dead in zip(joint[:2], padding(*joint[:2], *joint[5:]), strict=True):
        array[dead] = np.nan
    result, rounds = fused(backend, joint, **options)
    assert_agree(result, expected)
    assert np.sum(rounds, axis=0)[1] < live_cells(joint)[1] / 3


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_raw_scores_need_no_scoring_at_all(array_backend, forced, activation):
    """So the loss shows the screen's own dot products."""
    topology = list(TOPOLOGIES.values())[list(ACTIVATIONS).index(activation) % 2 * 3]
    joint = random_joint((70, 5), (17, 2), size=37, topology=topology)
    options = {"activation": activation, "topology": topology, "from_log_probs": True, "dropout": 0.2, "seed": 1}
    result, rounds = fused(array_backend, joint, **options)
    assert rounds == []
    assert_agree(result, unscreened(joint, **options))


def test_raw_scores_are_dropped_by_the_mask_of_their_own_cells_in_every_patch(array_backend, forced):
    joint = random_joint((300, 5), (150, 2), size=512 if array_backend.name == "numpy" else 5)
    options = {"from_log_probs": True, "dropout": 0.2, "seed": 1, "reduction": "none", **TANH}
    loss = array_backend.joint_rnnt_loss(*joint, **options)
    np.testing.assert_allclose(loss, cupy_rnnt.joint_rnnt_loss(*joint.astype("f8"), **options), rtol=2e-6)


def test_big_blanks_count_in_the_occupancy(backend, forced):
    """Most frames are left by a big blank, from cells that nothing else makes matter."""
    topology = cupy_rnnt.MultiBlank([2, 4])
    joint = random_joint((24, 17), (3, 2), topology=topology)
    joint.bias[-3:-1] += 25
    assert_agree(fused(backend, joint, topology=topology)[0], unfused(joint, **TANH, topology=topology, long=True))


def test_many_durations(array_backend, forced):
    topology = cupy_rnnt.TDT(list(range(9)))
    joint = trained_joint(classes=20, topology=topology, margin=16)
    result, rounds = fused(array_backend, joint, topology=topology)
    assert_agree(result, unscreened(joint, topology=topology))
    assert np.sum(rounds) < sum(live_cells(joint)) / 3


def blocked(**options):
    return with_a_roadblock(trained_joint((60, 37), (48, 26), margin=16, **options), slice(20, 24), slice(14, 23))


def test_a_class_outside_the_transcript_blocks_the_screens_best_path(backend, forced):
    joint = blocked()
    result, rounds = fused(backend, joint)
    assert len(rounds) > 1
    assert [others for _, others in rounds[1:]] == [0] * len(rounds[1:])  # Its neighbour was done at once.
    assert_agree(result, unfused(joint, **TANH, long=True))


def test_without_the_certificate_that_loss_would_be_wrong(forced, monkeypatch):
    joint = blocked()
    right = cupy_rnnt.joint_rnnt_loss(*joint, **TANH, reduction="none")
    monkeypatch.setattr(screening, "LOSS_TOLERANCE", 60)  # Less than a whole path, so there is one round.
    assert cupy_rnnt.joint_rnnt_loss(*joint, **TANH, reduction="none")[0] < right[0] - 1


def test_a_label_equal_to_the_blank_counts_once(backend, forced):
    """Counted twice, each arc of those columns would lose log 2, and the paths that linger there would be missed."""
    joint = trained_joint((150,), (30,), margin=20)
    joint.targets[0, 3] = len(joint.bias) - 1
    joint.encoder_out[0, 20:, 0], joint.encoder_out[0, 147:, 0] = 4 * 20, 4 * 30
    result, _ = fused(backend, joint, check=False)
    assert_agree(result, unscreened(joint, check=False))


def _spoil(joint, where):
    unused = 0
    joint.targets[joint.targets == unused] = 1
    if where == "weight":
        joint.weight[unused, 2] = np.nan
    elif where == "bias":
        joint.bias[unused] = np.inf
    elif where == "hidden":
        joint.predictor_out[0, -1, 2] = np.nan
    else:  # Only in one corner, far from every likely path, does the unused class overflow.
        with_a_roadblock(joint, slice(0, 1), slice(28, 31), height=3e38)
        joint.weight[unused, 1], joint.bias[unused] = 2e38, 2e38


@pytest.mark.parametrize("where", ["weight", "bias", "hidden", "overflow"])
def test_it_hides_no_nan(backend, forced, where):
    joint = trained_joint()
    _spoil(joint, where)
    (loss, _), _ = fused(backend, joint)
    assert np.isnan(loss).tolist() == [True, where in ("weight", "bias")]


def test_it_hides_no_overflow_of_float16(torch_backend, forced):
    joint = with_a_roadblock(trained_joint(), slice(0, 1), slice(28, 31), height=8e4).astype(np.float16)
    (loss, _), _ = fused(torch_backend, joint)
    assert np.isnan(loss).tolist() == [torch_backend.is_cuda, False]  # The CPU multiplies in float32.


@pytest.mark.parametrize("scale", [1e9, 1e15])
def test_a_huge_loss_certifies_nothing(backend, forced, scale):
    joint = trained_joint()
    joint.weight[...] *= scale
    (loss, _), rounds = fused(backend, joint)
    assert np.sum(rounds, axis=0).tolist() == live_cells(joint)
    np.testing.assert_allclose(loss, unscreened(joint)[0], rtol=1e-5)


def test_no_path_and_a_bad_label_leave_the_others_alone(backend, forced):
    joint = trained_joint((44, 20, 37), (30, 26, 26), margin=12)
    joint.targets[2, 5] = 99
    options = {"topology": "modified", "check": False, "grad_output": [1.0, 1.0, 0.0]}
    (loss, grads), _ = fused(backend, joint, **options)
    first = Joint(*(array[:1] for array in joint[:2]), *joint[2:4], *(array[:1] for array in joint[4:]))
    assert loss[1] == np.inf
    assert np.isnan(loss[2])
    assert not grads[0][1:].any()
    assert_agree((loss[:1], (grads[0][:1], grads[1][:1], *grads[2:])), unscreened(first, topology="modified"))


@pytest.mark.parametrize(("dtype", "rounding"), [(np.float16, 2**-11), (ml_dtypes.bfloat16, 2**-8)])
def test_half_types_agree_with_their_own_unscreened_results(backend, forced, dtype, rounding):
    joint = trained_joint(margin=12).astype(dtype)
    (loss, grads), rounds = fused(backend, joint)
    (full_loss, full_grads), _ = fused(backend, joint, min_occupancy=0)
    assert np.sum(rounds) < sum(live_cells(joint)) / 3
    np.testing.assert_allclose(loss, full_loss, rtol=2e-6)
    assert all(relative_error(*pair) < rounding for pair in zip(grads, full_grads, strict=True))


@pytest.mark.parametrize("scale", [1e4, 1e6 / 8, 1e6])
@pytest.mark.parametrize("chunk_bytes", [None, 1000])
def test_large_logits_keep_their_gradient(backend, scale, chunk_bytes):
    """Backward multiplies other rows together than forward did, so its logits may round differently."""
    joint = random_joint((30,), (10,), size=64, classes=29)
    joint.weight[...] *= 8 * scale
    result, _ = fused(backend, joint, chunk_bytes=chunk_bytes)
    assert_agree(result, unfused(joint, **TANH, long=True), tolerance=1e-3, loss_tolerance=1e-5)


def traced_peak(joint, **options):
    tracemalloc.start()
    try:
        result = cupy_rnnt.joint_rnnt_loss_and_grad(*joint, **TANH, **options)
        return result, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_band_wider_than_the_lattice_is_the_lattice():
    joint = random_joint((30, 25), (20, 12))
    starts = np.zeros((2, 30), int)
    (wide, peak), (fitting, least) = (traced_peak(joint, band_starts=starts, band_width=w) for w in (100_000, 21))
    assert bits(wide) == bits(fitting)
    assert peak < 2 * least


def test_a_trained_model_needs_at_most_80_bytes_a_cell_beside_the_chunk():
    joint = trained_joint((433,) * 6, (101,) * 6, classes=130, margin=12)
    assert traced_peak(joint, chunk_bytes=1 << 17)[1] < 80 * sum(live_cells(joint))


class Launches(TorchDispatchMode):
    """PyTorch's operators that would put work on a GPU."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view and "empty" not in operator.name():
            self.names.append(operator.name())
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_step_that_certifies_at_once_waits_twice_and_launches_little(monkeypatch, dtype):
    joint = trained_joint(classes=500, margin=14)
    model = [torch.tensor(array).to(dtype).requires_grad_() for array in joint[:4]]
    transcripts, ours, reads = [torch.tensor(array) for array in joint[4:]], [], []

    def launch(variant, *rest):
        ours.append(variant.name)
        emulated_launch(variant, *rest)

    def to_host(self, array):
        if array.dtype != torch.int64:  # The counts that forward leaves for backward are on the host already.
            reads.append(len(ours))
        return _devices.GpuTensors.to_host(self, array)

    def add_matmul(self, left, right, total):  # One call on a GPU, which widens as it goes.
        ours.append("addmm")

    monkeypatch.setattr(EmulatedTensors, "empty", _devices.GpuTensors.empty)
    monkeypatch.setattr(EmulatedTensors, "to_host", to_host)
    monkeypatch.setattr(EmulatedTensors, "add_matmul", add_matmul)
    monkeypatch.setattr(_operators, "_observed", lambda _: False)
    one = torch.ones(())
    with on_emulator(launch=launch), Launches() as theirs:
        loss = cupy_rnnt.torch.joint_rnnt_loss(*model, *transcripts, **TANH)
        forward = len(ours)
        torch.autograd.grad(loss, model, one)
    assert len(reads) == 2
    assert max(reads) <= forward
    assert len(ours) + len(theirs.names) + len(reads) <= 35, (ours, theirs.names)
