"""The CUDA kernels on both sides of every size at which they change course, against NumPy in float64.

Sizes come from ``tuning``, so they follow it. The last tests watch memory, which only the emulator can do.
"""

import contextlib
import functools
import itertools
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import cupy_rnnt
from cupy_rnnt import TDT, MultiBlank
from cupy_rnnt._arrays import calls
from cupy_rnnt._core import dlpack
from cupy_rnnt._core.activations import ACTIVATIONS
from cupy_rnnt._core.interfaces import Chunk, Selection
from cupy_rnnt._core.joiner import Joiner
from cupy_rnnt._core.ledger import TILE
from cupy_rnnt._core.options import parse_options
from cupy_rnnt._core.specs import sum_type
from cupy_rnnt._cuda import tuning
from cupy_rnnt._cuda.kernels import BLOCK
from cupy_rnnt._cuda.stages import _BAND_FILL_BLOCKS
from support import emulator, screen
from support.front_ends import all_backends, emulated_launch, on_emulator
from support.joint_reference import assert_agree, random_joint, trained_joint, unfused
from support.reference import relative_error

ROUNDING = {"float16": 2.0**-11, "bfloat16": 2.0**-8, "float32": 0.0, "float64": 0.0}
DTYPES = {name: np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name) for name in ROUNDING}
FAMILIES = {name: name for name in ("regular", "modified", "constrained", "ctc")}
FAMILIES |= {"tdt": TDT((0, 1, 2, 3, 4)), "multiblank": MultiBlank((2, 4))}
WARP, VECTOR_BYTES = 32, 16
SEVERAL_BLOCKS = 2 * BLOCK + 41  # At BLOCK + 1, a loop's second round has one step, which may be padding.
DEEPEST = 8  # No kernel keeps more loads, or levels of the sweep, in flight.

each_dtype = pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
each_family = pytest.mark.parametrize("family", FAMILIES)
each_side = pytest.mark.parametrize("side", ["start", "end"])
emulator_only = pytest.mark.skipif("emulator" not in map(repr, all_backends()), reason="needs the emulator")


def around(*sizes):
    return sorted({size + step for size in sizes for step in (-1, 0, 1)})


def changes(function, sizes):
    """The sizes just before and just after each change in a function's value."""
    return sorted({size for pair in itertools.pairwise(sizes) if len(set(map(function, pair))) > 1 for size in pair})


def make_batch(lengths, classes, dtype=np.float32, family="regular"):
    """Keyword arguments for utterances of these (T, U). No logit is negligible, and the padding is NaN."""
    rng = np.random.default_rng(classes)
    frames, labels = np.array(lengths).T.copy()
    tokens = classes - (len(FAMILIES["tdt"].durations) if family == "tdt" else 0)
    in_time = np.arange(frames.max()) < frames[:, None]
    live = in_time if family == "ctc" else in_time[..., None] & (np.arange(labels.max() + 1) <= labels[:, None, None])
    logits = rng.uniform(-1, 1, (*live.shape, classes)).astype(np.float32)
    logits[~live] = np.nan
    targets = rng.integers(0, max(tokens - (3 if family == "multiblank" else 1), 1), (len(frames), labels.max()))
    batch = {"logits": logits.astype(dtype), "targets": targets, "logit_lengths": frames, "target_lengths": labels}
    return batch | {"blank": -1} | ({} if family == "ctc" else {"topology": FAMILIES[family]})


def loss_and_grad(backend, batch, **options):
    function = backend.rnnt_loss_and_grad if "topology" in batch else backend.ctc_loss_and_grad
    return function(**batch, **{"reduction": "none"} | options)


def assert_each_element(found, true, dtype, message=""):
    """Element by element, since a norm would hide one wrong element in a long row."""
    rtol, atol = (1e-10, 1e-12) if dtype == np.float64 else (ROUNDING[dtype.name] + 5e-5, 5e-6)
    np.testing.assert_allclose(found.astype(np.float64), true, rtol, atol, equal_nan=False, err_msg=message)


def assert_right(backend, batch, out=None, **options):
    exact = batch["logits"].astype(np.float64)
    true_loss, true_grad = loss_and_grad(cupy_rnnt, batch | {"logits": exact}, **options)
    loss, grad = loss_and_grad(backend, batch, out=out, **options)
    message = f"logits of shape {exact.shape}"
    assert true_grad.any(), message
    tolerance = 1e-12 if grad.dtype == np.float64 else 2e-6
    np.testing.assert_allclose(loss, true_loss, tolerance, tolerance, equal_nan=False, err_msg=message)
    assert_each_element(grad, true_grad, batch["logits"].dtype, message)
    assert not grad[np.isnan(exact)].any(), message
    return loss.tobytes() + grad.tobytes()


def assert_rows_right(backend, widths, dtype):
    assert widths
    for classes in widths:
        assert_right(backend, make_batch([(3, 2), (2, 1)], classes, dtype))


def shifted(array, elements):
    """A copy that starts this many elements past a 16-byte boundary."""
    memory = np.empty(array.size + 2 * VECTOR_BYTES, array.dtype)
    copy = memory[-memory.ctypes.data % VECTOR_BYTES // array.itemsize + elements :][: array.size].reshape(array.shape)
    copy[...] = array
    return copy


@each_dtype
def test_every_width_up_to_four_vectors(cuda_backend, dtype):
    assert_rows_right(cuda_backend, range(2, 4 * VECTOR_BYTES // dtype.itemsize + 2), dtype)


@each_dtype
def test_each_step_in_the_lanes_per_row_and_the_rows_per_block(cuda_backend, dtype):
    def shape(classes):
        return tuning.CURRENT.score_shape(classes * dtype.itemsize), min(
            tuning.CURRENT.gradient_tile(classes * dtype.itemsize), 3
        )

    widest = max(tuning.CURRENT.score_tile_bytes, tuning.CURRENT.gradient_tile_bytes) // dtype.itemsize
    assert_rows_right(cuda_backend, [*changes(shape, range(2, widest)), *around(widest)], dtype)


@each_dtype
def test_each_number_of_vectors_in_flight(cuda_backend, dtype):
    vector = VECTOR_BYTES // dtype.itemsize
    full = [n for n in range(2, (DEEPEST + 1) * WARP + 1) if n % tuning.CURRENT.score_shape(n * VECTOR_BYTES)[1] == 0]
    for vectors in (*full, *range(BLOCK, (DEEPEST + 2) * BLOCK, BLOCK)):
        for classes in (vectors * vector - 1, vectors * vector, (vectors + 1) * vector):
            assert_right(cuda_backend, make_batch([(1, 0)], classes, dtype))


@each_dtype
@pytest.mark.parametrize("classes", [3, 29, 500, 1025])
def test_rows_that_just_fill_and_just_overflow_a_block(cuda_backend, dtype, classes):
    tile, lanes = tuning.CURRENT.score_shape(classes * dtype.itemsize)
    for rows in around(BLOCK // lanes, tile, tuning.CURRENT.gradient_tile(classes * dtype.itemsize), BLOCK):
        assert_right(cuda_backend, make_batch([(max(rows, 1), 0)], classes, dtype))


@each_dtype
@pytest.mark.parametrize("classes", [3, 29, 64, 1025])
def test_every_misalignment_of_the_input_and_the_output(cuda_backend, dtype, classes):
    batch, vector = make_batch([(3, 2), (2, 1)], classes, dtype), VECTOR_BYTES // dtype.itemsize
    for shift in range(vector):
        moved = batch | {"logits": shifted(batch["logits"], shift)}
        outs = [shifted(np.full_like(batch["logits"], np.nan), k) for k in {0, shift, (shift + 1) % vector}]
        assert len({assert_right(cuda_backend, moved, out) for out in (*outs, moved["logits"])}) == 1


@pytest.mark.parametrize("size", [*around(BLOCK), SEVERAL_BLOCKS])
def test_a_block_of_utterances_labels_or_band_starts(cuda_backend, size):
    batch = make_batch([(1 + b % 2, b % 3) for b in range(size)], 5)
    assert_right(cuda_backend, batch, reduction="token_mean", grad_output=np.float32(size))
    assert_right(cuda_backend, batch | {"logits": batch["logits"][~np.isnan(batch["logits"][..., 0])]})
    assert_right(cuda_backend, make_batch([(2, size), (3, 1)], 5))
    batch = make_batch([(size, 5)], 5)
    starts = np.arange(size)[None] * 4 // size
    assert_right(cuda_backend, batch | {"logits": batch["logits"][:, :, :3].copy(), "band_starts": starts})


@pytest.mark.parametrize("labels", [*around(WARP // 2, WARP, BLOCK), BLOCK + 41])
def test_a_warp_or_a_block_of_ctc_labels(cuda_backend, labels):
    assert_right(cuda_backend, make_batch([(labels * 3 // 2, labels), (4, 2)], 12, family="ctc"))


def test_a_band_with_more_utterances_and_slots_than_the_blocks_that_fill_it(cuda_backend):
    frames, labels, width = 130, 40, 3
    assert frames * labels > _BAND_FILL_BLOCKS * BLOCK
    batch = make_batch([(frames - b, labels) for b in range(_BAND_FILL_BLOCKS + 1)], 5)
    starts = (np.arange(frames) * (labels + 1 - width) // (batch["logit_lengths"][:, None] - 1)).clip(0, labels)
    assert_right(cuda_backend, batch | {"logits": batch["logits"][:, :, :width].copy(), "band_starts": starts})


@pytest.mark.parametrize("place", [3, BLOCK + 3, 2 * BLOCK + 3])
def test_one_odd_label_or_start_in_any_round_of_a_thread(cuda_backend, place):
    batch = make_batch([(2, SEVERAL_BLOCKS)] * 2, 5)
    batch["targets"][:, place] = 4, 5
    with pytest.warns(UserWarning, match=rf"targets\[0, {place}\].*the blank"):
        cuda_backend.rnnt_loss(**batch | {"target_lengths": [SEVERAL_BLOCKS, 1]})
    assert np.isnan(cuda_backend.rnnt_loss(**batch, reduction="none", check=False)).tolist() == [False, True]
    starts = -1 * (np.arange(SEVERAL_BLOCKS) == place)[None]
    assert np.isnan(cuda_backend.rnnt_loss(**make_batch([(SEVERAL_BLOCKS, 1)], 5), band_starts=starts, check=False))


def test_an_alignment_and_an_occupancy_with_several_blocks_of_labels(cuda_backend):
    batch = make_batch([(3, SEVERAL_BLOCKS), (4, 2)], 5, np.float64)
    np.testing.assert_array_equal(cuda_backend.rnnt_align(**batch).frames, cupy_rnnt.rnnt_align(**batch).frames)
    np.testing.assert_allclose(cuda_backend.rnnt_occupancy(**batch), cupy_rnnt.rnnt_occupancy(**batch), atol=1e-10)


def cornered(positions, dtype=np.float32):
    """A square lattice whose likely paths visit the corner, which is the last node of the longest level."""
    batch = make_batch([(positions - 1, positions - 1)], 2, dtype)
    batch["logits"][0, 0, :-1, 0] += 8
    batch["logits"][0, :, -1, 1] += 8
    return batch


@pytest.mark.parametrize("positions", around(WARP, 2 * WARP, tuning.CURRENT.sweep_threads))
def test_levels_that_just_fill_and_just_overflow_the_sweeps_threads(cuda_backend, positions):
    assert_right(cuda_backend, cornered(positions))


@each_family
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_striding_threads_and_global_memory_give_the_same_bits(cuda_backend, family, dtype):
    for longest in ((3 * WARP + 9, 2 * WARP + 9), (WARP + 9, 2 * WARP)):  # The shorter axis indexes a level.
        batch = make_batch([longest, (9, 5)], 9, dtype, family)
        expected = assert_right(cuda_backend, batch)
        for change in ({"sweep_threads": WARP}, {"ring_bytes": 0}):
            with mock.patch.object(tuning, "CURRENT", tuning.Tuning(**change)):
                assert assert_right(cuda_backend, batch) == expected


@each_family
def test_every_number_of_levels_up_to_twice_the_prefetch(cuda_backend, family):
    lengths = [(frames, labels) for frames in range(2 * DEEPEST + 2) for labels in (0, 2)]
    for more_labels in ([], [(3, 3 * DEEPEST)]):
        assert_right(cuda_backend, make_batch(lengths + more_labels, 9, family=family))


@pytest.mark.parametrize("surplus", [-9, 9], ids=["more labels", "more frames"])
def test_the_widest_ring_and_the_first_that_does_not_fit(cuda_backend, surplus):
    far = {"topology": MultiBlank((2, 40))}  # With short arcs the threads run out before the shared memory does.
    reach = parse_options(**far).graph().reach
    fits, overflows = changes(lambda positions: tuning.CURRENT.sweep_shape(positions, reach)[1], range(1, 1 << 14))
    for positions in (fits, overflows):
        lengths = positions - 1 + max(surplus, 0), positions - 1 - min(surplus, 0)
        assert_right(cuda_backend, make_batch([lengths], 9, family="multiblank") | far)


@pytest.mark.parametrize(("name", "value"), [(name, v) for name, values in tuning.CANDIDATES.items() for v in values])
def test_every_candidate_of_the_tuner(cuda_backend, monkeypatch, name, value):
    monkeypatch.setattr(tuning, "CURRENT", tuning.Tuning(**{name: value}))
    if name.startswith("sweep"):
        assert_right(cuda_backend, cornered(value + 1))
    for dtype, classes in zip(DTYPES.values(), (29, 1025, 500, 3), strict=True):
        assert_right(cuda_backend, make_batch([(24, 6), (19, 4)], classes, dtype))


def assert_joiner_right(front_end, dtype, frames, width, size, activation="tanh", shift=0):
    """Calls the backend itself, since only PyTorch's front end joins in a half type."""
    rng = np.random.default_rng(size)
    cells = np.flatnonzero(np.arange(2 * frames * width) % 7 != 3)
    ends = np.searchsorted(cells, [frames * width, 2 * frames * width])
    shapes = (2, frames, size), (2, width, size), (len(cells), size), (len(cells), size)
    floats = [shifted(rng.uniform(-1, 1, shape).astype(np.float32).astype(dtype), shift) for shape in shapes]
    totals = [np.ones(shape, sum_type(dtype.name)) for shape in shapes[:2]]

    def run(cells, encoder, predictor, d_hidden, hidden, *totals):
        backend = calls.backend_for(dlpack.gpu_of("encoder", encoder))
        adopt = functools.partial(backend.device.adopt, "array")
        joiner = Joiner(adopt(encoder), adopt(predictor), activation, dropout=0.25, seed=2**40 + 1)
        selection = Selection(cells, cells, ends, backend.device.empty((2, frames, width), "int32"))
        backend.join(joiner, selection, adopt(hidden))
        backend.unjoin(joiner, Chunk(selection, adopt(hidden).copy(), None), adopt(d_hidden), *totals)
        return hidden, *totals

    true = run(cells, *(array.astype(np.float64) for array in (*floats, *totals)))
    with front_end.active():
        found = [front_end.get(array) for array in run(*map(front_end.put, (cells, *floats, *totals)))]
    for ours, theirs in zip(found, true, strict=True):
        terms = 1 if ours is found[0] else max(frames, width) ** 0.5  # Rounding grows with the length of a sum.
        assert_each_element(ours.astype(np.float64) / terms, theirs / terms, ours.dtype, f"{frames, width, size}")


@each_dtype
def test_the_joiner_at_every_vector_warp_and_block_of_units(cuda_backend, dtype):
    vector = VECTOR_BYTES // dtype.itemsize
    for size in around(vector, WARP, WARP * vector, 2 * WARP * vector, BLOCK // 2 * vector, BLOCK * vector):
        assert_joiner_right(cuda_backend, dtype, 3, 2, size)
    for vectors in (80, BLOCK + 41):  # Rows that end within a warp, and a second round of units.
        assert_joiner_right(cuda_backend, dtype, 5, 4, vectors * vector)
    assert_joiner_right(cuda_backend, dtype, 3, 2, 4 * vector, shift=1)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_joiner_with_a_block_of_frames_or_labels(cuda_backend, activation):
    for length in [*around(BLOCK // 2), SEVERAL_BLOCKS] if activation == "tanh" else [DEEPEST + 1]:
        assert_joiner_right(cuda_backend, DTYPES["float32"], length, 2, 5, activation)
        assert_joiner_right(cuda_backend, DTYPES["float32"], 2, length, 5, activation)


def test_the_joiner_clears_every_unit_of_a_dropped_utterance(cuda_backend):
    joint, weights = random_joint(size=WARP + 9), np.array([1, 0, 1], np.float32)
    found = cuda_backend.joint_rnnt_loss_and_grad(
        *joint, blank=-1, activation="tanh", reduction="none", grad_output=weights
    )
    assert_agree(found, unfused(joint, blank=-1, activation="tanh", weights=weights))


@pytest.mark.parametrize("banded", [False, True], ids=["padded", "band"])
def test_the_screen_with_several_patches_slabs_tiles_and_blocks_of_classes(cuda_backend, banded):
    """A wrong bound could hide behind the scoring that follows, so the cells that are scored must agree too."""
    frames, labels, width = (150, 131), (70, 41), 30
    joint = trained_joint(frames, labels, size=2 * WARP + 9, classes=SEVERAL_BLOCKS, margin=14)
    options = {"blank": -1, "activation": "tanh", "reduction": "none"}
    if banded:
        starts = np.arange(150) * (np.array(labels)[:, None] + 1 - width) // (np.array(frames)[:, None] - 1)
        options |= {"band_starts": starts, "band_width": width}
    assert min(frames) * width > 2 * TILE
    with screen.rounds_of_scoring() as rounds:
        found = cuda_backend.joint_rnnt_loss_and_grad(*joint, **options)
    with screen.rounds_of_scoring() as on_cpu:
        cupy_rnnt.joint_rnnt_loss(*joint, **options)
    assert_agree(found, cupy_rnnt.joint_rnnt_loss_and_grad(*joint.astype("f8"), **options))
    assert np.sum(rounds) < sum(frames) * width / 2
    np.testing.assert_allclose(rounds, on_cpu, rtol=0.01)


@pytest.mark.parametrize(("place", "unit"), [(3, 2 * WARP + 3), (BLOCK + 3, 3), (2 * BLOCK + 3, WARP + 3)])
def test_the_screen_sees_a_nan_weight_in_any_round_of_a_thread(cuda_backend, place, unit):
    joint = trained_joint(size=2 * WARP + 9, classes=SEVERAL_BLOCKS)
    joint.targets[joint.targets == place] = 0
    joint.weight[place, unit] = np.nan
    with screen.rounds_of_scoring() as rounds:
        assert np.isnan(cuda_backend.joint_rnnt_loss(*joint, blank=-1, activation="tanh"))
    assert rounds == [screen.live_cells(joint)]


def assert_additive_right(backend, lengths, classes, dtype=np.float32, family="regular", gap=0):
    """With a large ``gap`` between the two sides' peaks, every other frame's cells are computed directly."""
    batch = make_batch(lengths, classes, np.float32, family)
    logits = batch.pop("logits")
    encoder, predictor = logits[:, :, 0].copy(), logits[:, 0].copy()
    encoder[:, ::2, 0] += gap
    predictor[..., 1 if family == "tdt" else -2] += gap  # In a long row, the peaks fall in different rounds.
    sides = {"encoder_logits": encoder.astype(dtype), "predictor_logits": predictor.astype(dtype)}
    exact = {name: side.astype(np.float64) for name, side in sides.items()}
    true_loss, true_grads = cupy_rnnt.additive_rnnt_loss_and_grad(**exact, **batch, reduction="none")
    loss, grads = backend.additive_rnnt_loss_and_grad(**sides, **batch, reduction="none")
    np.testing.assert_allclose(loss, true_loss, 2e-6, equal_nan=False)
    for grad, true in zip(grads, true_grads, strict=True):
        assert true.any()
        assert relative_error(grad, true) < ROUNDING[grad.dtype.name] + 2e-5, (lengths, classes)


@pytest.mark.parametrize("gap", [0, 800])
@pytest.mark.parametrize("size", [*around(WARP, BLOCK), SEVERAL_BLOCKS])
def test_the_additive_joiner_with_a_warp_or_a_block_of_classes_frames_or_labels(cuda_backend, size, gap):
    assert_additive_right(cuda_backend, [(4, 2), (2, 1)], size, gap=gap)
    assert_additive_right(cuda_backend, [(size, 2), (2, 1)], 5, np.float64, gap=gap)
    assert_additive_right(cuda_backend, [(3, size - 1), (2, 1)], 5, np.float64, gap=gap)


@each_family
def test_every_schedule_gives_the_same_bits(cuda_backend, family):
    batch = make_batch([(WARP + 20, WARP + 2), (9, 5)], 37, family=family)
    assert len({assert_right(cuda_backend, batch) for _ in range(4)}) == 1


class Fenced:
    """A front end whose every array touches a guard page, and whose kernels keep even their unused reads."""

    def __init__(self, side):
        self.side = side

    def active(self):
        return on_emulator(self.side, functools.partial(emulated_launch, optimize=False))

    def put(self, array):
        if not isinstance(array, np.ndarray):
            return array
        offset = -array.nbytes % VECTOR_BYTES if self.side == "end" else 0
        copy = emulator.guarded(array.shape, array.dtype, side=self.side, offset=offset)
        copy[...] = array
        return copy

    def get(self, array):
        return array

    def __getattr__(self, name):
        def call(**arguments):
            with self.active():
                return getattr(cupy_rnnt, name)(**{key: self.put(value) for key, value in arguments.items()})

        return call


@emulator_only
@each_side
@each_dtype
def test_the_row_kernels_and_the_joiner_stay_inside_their_buffers(side, dtype):
    for classes in (2, 7, 29, 64, 1025):
        batch = make_batch([(3, 2), (2, 1), (3, 2)], classes, dtype)
        for out in (None, np.full_like(batch["logits"], np.nan)):
            assert_right(Fenced(side), batch, out)
        assert_joiner_right(Fenced(side), dtype, 3, 2, classes)


@emulator_only
@each_side
@each_family
def test_the_lattice_kernels_stay_inside_their_buffers(monkeypatch, side, family):
    fenced, batch = Fenced(side), make_batch([(9, 4), (0, 0), (1, 3), (9, 4)], 11, family=family)
    assert_right(fenced, batch)
    wild = {"logit_lengths": np.array([10, -1, 1, 9]), "targets": batch["targets"] + [[0], [0], [0], [2**40]]}
    assert np.isnan(loss_and_grad(fenced, batch | wild, check=False)[0]).tolist() == [True, True, False, True]
    gaps = np.arange(20).reshape(4, 5) % 3 == 0
    if family == "ctc":
        monkeypatch.setattr("cupy_rnnt._cuda.paths.stretch_of", lambda *sizes: 8)
        monkeypatch.setattr(tuning, "CURRENT", tuning.Tuning(sweep_threads=32))
        for given in (batch, batch | wild):
            given = {**given, "gaps": gaps, "check": False}
            np.testing.assert_array_equal(fenced.ctc_align(**given).frames, cupy_rnnt.ctc_align(**given).frames)
    else:
        band = {"logits": batch["logits"][:, :, :3].copy(), "band_starts": np.tile(np.arange(9) // 3, (4, 1))}
        packed = {"logits": batch["logits"][~np.isnan(batch["logits"][..., 0])]}
        for layout in (batch, batch | band, batch | packed):
            assert_right(fenced, layout)
            found = (module.rnnt_align(**layout, gaps=gaps, gap_penalty=3).frames for module in (fenced, cupy_rnnt))
            np.testing.assert_array_equal(*found)
            np.testing.assert_allclose(fenced.rnnt_occupancy(**layout), cupy_rnnt.rnnt_occupancy(**layout), atol=1e-5)
    monkeypatch.setattr(tuning, "CURRENT", tuning.Tuning(ring_bytes=0))
    assert_right(fenced, batch)


@emulator_only
@each_side
@pytest.mark.parametrize("family", ["regular", "tdt", "multiblank"])
def test_the_additive_and_fused_joiners_stay_inside_their_buffers(side, family):
    lengths = [(9, 4), (1, 0), (2, 3), (9, 4)]
    for gap in (0, 800):
        assert_additive_right(Fenced(side), lengths, 11, np.float64, family, gap)
    batch, rng = make_batch(lengths, 11, family=family), np.random.default_rng(0)
    shapes = {"encoder_out": (4, 9, 3), "predictor_out": (4, 5, 3), "weight": (batch.pop("logits").shape[-1], 3)}
    batch |= {name: rng.standard_normal(shape) for name, shape in shapes.items()}
    batch |= {"bias": None, "activation": "tanh"}
    np.testing.assert_allclose(Fenced(side).joint_rnnt_loss(**batch), cupy_rnnt.joint_rnnt_loss(**batch), 1e-12)


@emulator_only
@each_dtype
def test_padding_is_never_read_and_negligible_rows_are_read_once(dtype):
    batch = make_batch([(4, 3), (2, 1)], 8193, dtype)
    batch["logits"][0, 0, np.arange(3), batch["targets"][0]] += 40
    padding = np.isnan(batch["logits"][..., 0].astype(np.float32))
    negligible = (cupy_rnnt.rnnt_occupancy(**batch) < 1e-10) & (dtype != np.float64)
    assert dtype == np.float64 or (negligible & ~padding).any()
    expected = loss_and_grad(Fenced("start"), batch)
    logits, shared = Fenced("start").put(batch["logits"]), VECTOR_BYTES // dtype.itemsize

    def run(unread):
        def launch(variant, *arguments):
            with contextlib.ExitStack() as stack:
                for cell in np.argwhere(unread | negligible if variant.name == "gradient" else unread):
                    assert stack.enter_context(emulator.forbid(logits[tuple(cell)][shared:-shared]))
                emulated_launch(variant, *arguments, optimize=False)

        with on_emulator(launch=launch):
            return loss_and_grad(cupy_rnnt, batch | {"logits": logits})

    assert [result.tobytes() for result in run(padding)] == [result.tobytes() for result in expected]
    with pytest.raises(emulator.KernelFault, match="score"):
        run(~padding)


@emulator_only
def test_offsets_past_two_to_the_32():
    count, classes = 513, 2**18 + 1
    last = make_batch([(3, 2)], classes, np.float16)
    logits, out = (emulator.sparse((count, 8, 4, classes), np.float16) for _ in range(2))
    logits[-1, :3, :3] = last["logits"][0]
    assert logits[:-1].size > 2**32
    integers = ("targets", "logit_lengths", "target_lengths")
    batch = last | {name: np.concatenate([0 * last[name]] * (count - 1) + [last[name]]) for name in integers}

    def launch(variant, grid, threads, arguments, shared):
        last = range(grid[0] * (count - 1) // count, grid[0])  # The others would only fill gigabytes with zeros.
        emulated_launch(variant, grid, threads, arguments, shared, only=last if variant.name == "gradient" else None)

    with on_emulator(launch=launch):
        loss, _ = loss_and_grad(cupy_rnnt, batch | {"logits": logits}, out=out)
    true_loss, true_grad = loss_and_grad(cupy_rnnt, last | {"logits": last["logits"].astype(np.float64)})
    np.testing.assert_allclose(loss, [0] * (count - 1) + [true_loss[0]], rtol=2e-6)
    np.testing.assert_allclose(out[-1:, :3, :3], true_grad, rtol=2.0**-10, atol=2.0**-24)


@emulator_only
@each_family
def test_forward_and_backward_take_at_most_five_launches(family):
    names = []
    with on_emulator(launch=lambda variant, *rest: names.append(variant.name) or emulated_launch(variant, *rest)):
        loss_and_grad(cupy_rnnt, make_batch([(9, 4), (5, 2)], 11, family=family), reduction="mean", grad_output=2.0)
    assert 0 < len(names) <= 5, names
