"""The fused joiner's list of cells, against the occupancy of enumerated paths and of stored logits."""

import numpy as np
import pytest
import torch

import cupy_rnnt
import cupy_rnnt.torch
from support import screen
from support.joint_reference import (
    TOPOLOGIES,
    band_of,
    joiner_logits,
    leaf,
    random_joint,
    trained_joint,
    with_a_roadblock,
)
from support.reference import by_enumeration

TANH = {"blank": -1, "activation": "tanh"}


def logits_of(joint):
    return joiner_logits(*map(leaf, joint[:4]), "tanh").detach().numpy()


def assert_lists(found, dense, threshold, rtol=2e-5):
    """A cell within ``rtol`` of the threshold may be on either side."""
    cells, occupancy = found
    assert (cells.dtype, cells.shape) == (np.int64, (len(occupancy), 3))
    assert (np.diff(np.ravel_multi_index(cells.T, dense.shape)) > 0).all()
    np.testing.assert_allclose(occupancy, dense[tuple(cells.T)], rtol)
    assert (occupancy > threshold).all()
    left_out = dense.copy()
    left_out[tuple(cells.T)] = 0
    assert left_out.max() <= threshold * (1 + rtol)


@pytest.mark.parametrize("topology", TOPOLOGIES.values(), ids=TOPOLOGIES)
@pytest.mark.parametrize("options", [{}, {"delay_penalty": 0.3, "from_log_probs": True}], ids=["plain", "options"])
def test_every_topology(backend, topology, options):
    joint = random_joint((6, 4, 4), (3, 2, 0), topology=topology)
    dense = by_enumeration(logits_of(joint), *joint[4:], blank=-1, topology=topology, **options).occupancy
    assert ((dense > 0) & (dense < 0.1)).any()
    for given, used in ((None, 1e-8), (0.1, 0.1)):
        found = backend.joint_rnnt_occupancy(*joint, **TANH, **options, topology=topology, min_occupancy=given)
        assert found[1].dtype == np.float32
        assert_lists(found, dense, used)


def test_float64_lists_every_cell_on_a_path(backend):
    joint = random_joint(dtype="f8")
    joint.weight[...] *= 30
    dense = by_enumeration(logits_of(joint), *joint[4:], blank=-1).occupancy
    assert 0 < dense[dense > 0].min() < 1e-9
    assert_lists(backend.joint_rnnt_occupancy(*joint, **TANH), dense, 0, 1e-10)


def test_a_band_gives_label_positions(backend):
    joint, starts = random_joint((5, 4), (3, 2)), np.array([[0, 0, 1, 1, 2], [0, 0, 1, 1, 1]])
    dense = by_enumeration(band_of(logits_of(joint), starts, 2), *joint[4:], blank=-1, band_starts=starts).occupancy
    assert_lists(backend.joint_rnnt_occupancy(*joint, **TANH, band_starts=starts, band_width=2), dense, 1e-8)


@pytest.mark.parametrize("threshold", [1e-8, 1e-3])
@pytest.mark.parametrize("name", ["regular", "tdt"])
def test_the_screen_leaves_most_cells_unscored_and_the_list_right(backend, name, threshold):
    options = {"topology": TOPOLOGIES[name]}
    joint = trained_joint((70, 60), (58, 46), margin=16, classes=140, **options)
    joint = with_a_roadblock(joint, slice(20, 24), slice(14, 23))
    with screen.rounds_of_scoring() as rounds:
        found = backend.joint_rnnt_occupancy(*joint, **TANH, **options, min_occupancy=threshold)
    assert np.sum(rounds, axis=0)[1] < screen.live_cells(joint)[1] / 3
    assert_lists(found, cupy_rnnt.rnnt_occupancy(logits_of(joint), *joint[4:], blank=-1, **options), threshold, 2e-3)


@pytest.mark.parametrize("screened", [False, True])
def test_no_path_lists_nothing_and_a_nan_lists_every_live_cell(backend, screened):
    joint = random_joint((5, 2, 3, 0), (2, 3, 1, 0))
    dense = by_enumeration(logits_of(joint), *joint[4:], blank=-1, topology="modified").occupancy
    joint.encoder_out[2, 1, 0] = joint.encoder_out[1, 2:] = np.nan  # The second is padding.
    with screen.forced(screened):
        cells, occupancy = backend.joint_rnnt_occupancy(*joint, **TANH, topology="modified")
    first = cells[:, 0] == 0
    assert_lists((cells[first], occupancy[first]), dense[:1], 1e-8)
    assert cells[~first].tolist() == [[2, t, u] for t in range(3) for u in range(2)]
    assert np.isnan(occupancy[~first]).all()


def test_an_empty_batch_and_an_empty_list(backend):
    joint = random_joint((0,), (2,))
    for given in (
        joint,
        joint._replace(**{name: array[:0] for name, array in joint._asdict().items() if len(array) == 1}),
    ):
        cells, occupancy = backend.joint_rnnt_occupancy(*given, **TANH)
        assert (cells.shape, occupancy.shape) == ((0, 3), (0,))


def test_a_bad_threshold(backend):
    with pytest.raises(ValueError, match=r"min_occupancy.*\[0, 1\).*1\.5"):
        backend.joint_rnnt_occupancy(*random_joint(), **TANH, min_occupancy=1.5)


def test_tensors_carry_no_gradient_and_can_be_compiled_and_exported():
    class Cells(torch.nn.Module):
        def forward(self, *given):
            return cupy_rnnt.torch.joint_rnnt_occupancy(*given, **TANH, min_occupancy=0.1)

    def tensors(seed):
        return tuple(torch.tensor(array, requires_grad=array.dtype.kind == "f") for array in random_joint(seed=seed))

    compiled, exported = torch.compile(Cells(), backend="aot_eager"), torch.export.export(Cells(), tensors(0)).module()
    lists = [Cells()(*tensors(seed)) for seed in range(3)]
    assert len({len(cells) for cells, _ in lists}) > 1
    for seed, expected in enumerate(lists):
        assert not expected[1].requires_grad
        torch.testing.assert_close(compiled(*tensors(seed)), expected)
        torch.testing.assert_close(tuple(exported(*tensors(seed))), expected)
