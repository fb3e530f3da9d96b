"""Every offset in the kernels, past 2^31: a huge batch in sparse memory, of which only the last utterance is run.

The emulator faults on a signed overflow, and an offset that is cut to 32 bits finds zeros or a guard page.
"""

import math

import numpy as np
import pytest

import cupy_rnnt
from cupy_rnnt._arrays import calls
from cupy_rnnt._core import halves, paths
from cupy_rnnt._core.interfaces import Chunk, Selection
from cupy_rnnt._core.joiner import Joiner
from cupy_rnnt._core.ledger import TILE
from cupy_rnnt._core.options import changed, parse_options
from cupy_rnnt._cuda import tuning
from cupy_rnnt._cuda.backend import CudaBackend
from cupy_rnnt._cuda.kernels import BLOCK
from cupy_rnnt._losses import additive, aligners, fused, stored
from cupy_rnnt._losses.chunks import MODEL, JointModel
from cupy_rnnt._losses.operation import described, execute
from support import emulator, screen
from support.expectations import assert_close
from support.front_ends import EmulatedDriver, GuardedArrays, all_backends, emulated_launch
from support.joint_reference import assert_agree, random_joint, unfused
from support.reference import random_batch

pytestmark = pytest.mark.skipif("emulator" not in map(repr, all_backends()), reason="needs the emulator")

LENGTHS = "targets", "logit_lengths", "target_lengths"
OPTIONS = changed(parse_options(blank=0, reduction="none", check=False), save=True)
SIDE = 130  # Times 2^24 utterances, it is past 2^31.
GAPS = np.array([[False, True, False, False]])
LAST_ROWS = 28  # Of a chunk of the fused joiner, only these are multiplied.


class SparseArrays(GuardedArrays):
    def empty(self, shape, dtype):
        return emulator.sparse(tuple(shape), halves.dtype_of(dtype))

    def batched_matmul(self, left, right):
        assert right[-1].any()  # With no exponentials, every cell would be computed directly, and be right.
        product = self.empty((*left.shape[:2], right.shape[2]), "float64")
        product[-1] = left[-1] @ right[-1]
        return product

    zeros = empty

    def matmul(self, left, right, out, bias=None):
        super().matmul(left[-LAST_ROWS:], right, out[-LAST_ROWS:], bias)

    def add_matmul(self, left, right, total):
        super().add_matmul(left[:, -LAST_ROWS:], right[-LAST_ROWS:], total)

    def assign(self, target, source):
        last = slice(-1 if target.ndim == 3 else None, None)
        super().assign(target[last], source[last])


def backend_running(blocks):
    """``blocks(kernel, count)`` gives the ranges of a grid to run."""

    def launch(variant, grid, *rest):
        for only in blocks(variant.name, grid[0]):
            emulated_launch(variant, grid, *rest, only=only)

    return CudaBackend(SparseArrays(), EmulatedDriver(launch))


def last_of(batch, blocks):
    """Of blocks that are shared evenly among the utterances, those of the last."""
    return range(max(math.floor(blocks - blocks / batch) - 1, 0), math.ceil(blocks))


def corner(array):
    return (slice(-1, None), *map(slice, array.shape[1:]))


def in_last(array, *shape):
    """A batch of zeros, but for the start of its last utterance."""
    whole = emulator.sparse(shape, array.dtype)
    whole[corner(array)] = array
    return whole


def transcripts(small, batch, columns):
    shapes = (batch, columns), (batch,), (batch,)
    return {name: in_last(getattr(small, name), *shape) for name, shape in zip(LENGTHS, shapes, strict=True)}


def gradient(backend, operation, given, options):
    """The reduction reads every utterance, so its block is left out, and its factor written here."""
    forward = execute(operation, backend, given, options).results
    forward["factor"][...] = 1
    return forward, execute(stored.GRADIENT, backend, given | forward, options).results["logits"]


def exact(small):
    return small._replace(logits=small.logits.astype(np.float64))


def assert_last_path(best, true):
    labels = true.frames.shape[1]
    for name in ("frames", "durations"):
        assert best[name][-1].tolist() == getattr(true, name)[0].tolist() + [-1] * (best[name].shape[1] - labels)
    assert_close(best["scores"][-1:], true.scores)
    assert_close(best["label_scores"][-1:, :labels], true.label_scores)


@pytest.mark.parametrize("banded", [False, True], ids=["padded", "band"])
def test_rows_slots_labels_and_starts(banded):
    batch, small = 2**24, random_batch([6], [3], 5)
    given, band = transcripts(small, batch, SIDE), {}
    if banded:
        small, band = small._replace(logits=small.logits[:, :, :2]), {"band_starts": np.arange(6)[None] // 2}
        given["band_starts"] = in_last(band["band_starts"], batch, SIDE)
    given["logits"] = in_last(small.logits, batch, SIDE, 2 if banded else SIDE, 5)
    backend = backend_running(lambda name, count: [last_of(batch, count)])

    forward, grad = gradient(backend, stored.POSTERIORS, given, OPTIONS)
    assert_close(grad[corner(small.logits)], cupy_rnnt.rnnt_loss_and_grad(*exact(small), blank=0, **band)[1])
    assert forward["weights"].reshape(batch, -1, 2)[-1].sum(axis=0) == pytest.approx([3, 6])
    occupancy = cupy_rnnt.rnnt_occupancy(*exact(small), blank=0, **band)
    assert_close(execute(stored.OCCUPANCY, backend, given, OPTIONS).results["occupancy"][corner(occupancy)], occupancy)
    best = execute(aligners.PATHS, backend, given | {"gaps": in_last(GAPS, batch, SIDE + 1)}, OPTIONS).results
    assert_last_path(best, cupy_rnnt.rnnt_align(*exact(small), blank=0, gaps=GAPS, **band))


def test_ctc():
    batch, small = 2**24, random_batch([9], [4], 3)
    small = small._replace(logits=small.logits[:, :, 0])
    given = transcripts(small, batch, SIDE) | {"logits": in_last(small.logits, batch, 2 * SIDE, 3)}
    backend = backend_running(lambda name, count: [last_of(batch, count)])
    grad = gradient(backend, stored.LOSS, given, changed(OPTIONS, topology="ctc"))[1]
    assert_close(grad[corner(small.logits)], cupy_rnnt.ctc_loss_and_grad(*exact(small), blank=0, reduction="sum")[1])


def test_ctcs_best_path(monkeypatch):
    """In three stretches, each of two launches of the sweep."""
    monkeypatch.setattr("cupy_rnnt._cuda.paths.stretch_of", lambda *sizes: 128)
    batch, small = 2**24, random_batch([300], [3], 3)
    small = small._replace(logits=small.logits[:, :, 0])
    given = transcripts(small, batch, SIDE) | {"logits": in_last(small.logits, batch, 300, 3)}
    given["gaps"], options = (
        in_last(GAPS, batch, SIDE + 1),
        changed(OPTIONS, topology="ctc", save=False, gap_penalty=1.0),
    )
    best = execute(aligners.PATHS, backend_running(lambda name, count: [last_of(batch, count)]), given, options).results
    assert_last_path(best, cupy_rnnt.ctc_align(*exact(small), blank=0, gaps=GAPS, gap_penalty=1.0))


@pytest.mark.parametrize(
    ("others", "frames", "labels"),
    [([(2**20, 2**12)], 6, 3), ([(2**18, 0), (1, 2**18)], 8300, 1), ([(2**18, 0), (1, 2**18 + 1)], 2, 8300)],
    ids=["rows before it", "its own frames", "its own labels"],
)
def test_packed_rows(monkeypatch, others, frames, labels):
    """The other utterances make the rows many, or a level of the lattice long."""
    monkeypatch.setattr(tuning, "CURRENT", tuning.Tuning(sweep_threads=32))
    small = random_batch([frames], [labels], 3, dtype=np.float64)
    counts, rows = np.array([*others, (frames, labels)]).T, small.logits.reshape(-1, 3)
    given = dict(zip(LENGTHS, (in_last(small.targets, len(others) + 1, counts[1].max()), *counts), strict=True))
    given["logits"] = emulator.sparse((counts[0] @ (counts[1] + 1), 3), np.float64)
    given["logits"][-len(rows) :] = rows

    def blocks(name, count):
        if name == "prepare":
            return [range(count)]
        return [range(count - (1 if name == "sweep" else 2 + count * len(rows) // len(given["logits"])), count)]

    grad = gradient(backend_running(blocks), stored.LOSS, given, OPTIONS)[1]
    np.testing.assert_allclose(
        grad[-len(rows) :], cupy_rnnt.rnnt_loss_and_grad(*small, blank=0)[1].reshape(-1, 3), atol=1e-8
    )


def test_the_rows_of_one_block():
    """With no softmax to sum, a block takes 256 rows however long they are."""
    logits = emulator.sparse((1, 256, 1, 2**24), np.float16)
    logits[..., 0] = -np.arange(256)[:, None]
    given = {"logits": logits, "targets": [[]], "logit_lengths": [256], "target_lengths": [0]}
    backend = backend_running(lambda name, count: [range(count)])
    assert execute(stored.LOSS, backend, given, changed(OPTIONS, from_log_probs=True)).results["loss"] == 255 * 128


@pytest.mark.parametrize(("batch", "gap"), [(2**22, 0), (2**22, 800), (2**24, 0)])
def test_the_additive_joiner(batch, gap):
    classes, small = 9, random_batch([6], [3], 9)
    sides = small.logits[:, :, 0] + np.float32(gap) * np.eye(9, dtype="f4")[0], small.logits[:, 0].copy()
    sides[1][..., 1] += gap
    given = {name: in_last(side, batch, SIDE, classes) for name, side in zip(additive.SIDES, sides, strict=True)}
    given |= transcripts(small, batch, SIDE - 1)

    def blocks(name, count):
        if name in ("additive_exp", "additive_collect"):  # The encoder's rows, then the predictor's.
            return [last_of(batch, count / 2), last_of(2 * batch, count)]
        return [last_of(batch, count)]

    backend, options = backend_running(blocks), changed(OPTIONS, result_dtype="float64")
    logits = sides[0][:, :, None].astype(np.float64) + sides[1][:, None]
    log_probs = logits - np.logaddexp.reduce(logits, axis=3, keepdims=True)
    emissions = execute(additive.EMISSIONS, backend, given, options).results["emissions"]
    np.testing.assert_allclose(emissions[-1, :6, :4, 1], log_probs[0, ..., 0], 1e-10, 1e-10)
    if 2 * SIDE * batch >= 2**31:  # Backward has a block for each row of a side, which no grid can hold.
        return

    weights = cupy_rnnt.rnnt_loss_and_grad(log_probs, *small[1:], blank=0, from_log_probs=True)[1]
    emissions[-1, :6, :4] = np.stack([weights[0, ..., 1:].sum(axis=2), weights[0, ..., 0]], axis=2)
    grads = execute(additive.GRADIENTS, backend, given | {"d_emissions": emissions}, options).results
    true = cupy_rnnt.rnnt_loss_and_grad(logits, *small[1:], blank=0)[1]
    for name, side, axis in zip(additive.SIDES, sides, (2, 1), strict=True):
        assert_close(grads[name][corner(side)], true.sum(axis=axis))


def fused_step(backend, given, **options):
    backend.group_size = lambda problem: problem.batch
    options = changed(OPTIONS, blank=-1, activation="tanh", **options)
    forward = execute(fused.LOSS, backend, given, options)
    saved = given | forward.on_host | forward.results
    return forward.results["loss"], execute(fused.GRADIENTS, backend, saved, options).results


@pytest.mark.parametrize("banded", [False, True], ids=["padded", "band"])
def test_the_fused_joiners_rows_cells_and_inputs(banded):
    """A band's rows stay few, but its cells do not."""
    batch, side, size = 2**16, 257, 260
    small, band = random_joint([6], [3], size=size), {}
    given = transcripts(small, batch, side - 1) | {"weight": small.weight, "bias": small.bias}
    given |= {name: in_last(getattr(small, name), batch, side, size) for name in MODEL[:2]}
    if banded:
        band = {"band_starts": np.arange(6)[None] // 2, "band_width": 2}
        given["band_starts"] = in_last(band["band_starts"], batch, side)

    def blocks(name, count):
        if name == "finish":
            return [range(1), last_of(batch, count)]
        return [range(count) if count < batch else last_of(batch, count)]

    with screen.forced():
        loss, grads = fused_step(backend_running(blocks), given, band_width=band.get("band_width", 0))
    found = [grads[name][corner(getattr(small, name))] for name in MODEL[:2]] + [grads["weight"], grads["bias"]]
    assert_agree((loss[-1:], found), unfused(small, blank=-1, activation="tanh", **band))


def test_the_fused_joiners_layer():
    """Raw scores come from the screen alone, which reads two rows of the weight."""
    classes, small = 2**20, random_joint([3], [1], size=2**12 + 1, classes=2)
    weight, bias = emulator.sparse((classes, 2**12 + 1), np.float32), np.zeros(classes, np.float32)
    weight[-2:], bias[-2:] = small.weight, small.bias
    given = small._asdict() | {"weight": weight, "bias": bias, "targets": [[classes - 2]]}
    backend = backend_running(lambda name, count: [range(count - 1 if name == "layer" else 0, count)])
    options = changed(OPTIONS, blank=-1, activation="tanh", from_log_probs=True)
    loss = execute(fused.LOSS, backend, given, options).results["loss"]
    assert_close(loss, unfused(small, blank=-1, activation="tanh", from_log_probs=True)[0])


def test_the_fused_joiners_frames_and_positions():
    """The host's counts of so many utterances would be gigabytes, so this takes the pass apart."""
    batch, small = 2**24, random_joint([6], [3])
    given = transcripts(small, batch, SIDE - 1) | {"weight": small.weight, "bias": small.bias}
    given |= {name: in_last(getattr(small, name), batch, SIDE, 6) for name in MODEL[:2]}
    backend = backend_running(lambda name, count: [range(count) if count < batch else last_of(batch, count)])
    options = changed(OPTIONS, blank=-1, activation="tanh", from_log_probs=True)
    problem, buffers = described(aligners.JOINT_PATHS, backend.device, given, options)
    model = JointModel(backend, problem, buffers)
    ledger = fused.open_ledger(model, buffers)
    ledger.screen(model.joiner, model.layer)
    best = {name: backend.allocate(*spec) for name, spec in paths.piece_results(problem).items()}
    backend.best_paths(ledger.lattice, best, is_swept=False)
    true = cupy_rnnt.joint_rnnt_align(*small.astype("f8"), blank=-1, activation="tanh", from_log_probs=True)
    assert_last_path(best, true)
    assert_close(np.float32([best["label_arcs"][-1].sum() + best["blank_arcs"][-1].sum()]), true.scores)
    assert best["entries"][-1, :6].tolist() == np.searchsorted(true.frames[0], np.arange(6)).tolist()

    joiner, cells = Joiner(given["encoder_out"], given["predictor_out"], "tanh", 0.5), np.arange(4)
    cells += (batch - 1) * SIDE * SIDE
    hidden, expected = np.empty((2, 4, 6), np.float32)
    backend.join(joiner, Selection(cells, cells, None), hidden)
    calls.backend_for(None).join(joiner, Selection(cells, cells, None), expected)
    assert_close(hidden, expected)


def test_the_fused_joiners_chunk_of_logits():
    joint = random_joint([2**12 + 8], [0], size=1, classes=8)
    joint = joint._replace(weight=np.pad(30 * joint.weight, ((2**20 - 8, 0), (0, 0))), bias=None)
    by_rows = ("layer", "score", "rescore", "gradient")
    backend = backend_running(lambda name, count: [range(count - 1 if name in by_rows else 0, count)])
    assert_last_frame_right(backend, joint)


def test_the_fused_joiners_cells_of_one_utterance():
    frames, width = 2**12 + 2, 2**20
    joint, last_row = random_joint([frames], [0], size=1), (frames - 1) * width
    joint = joint._replace(predictor_out=np.tile(joint.predictor_out, (1, width, 1)))

    def blocks(name, count):
        chosen = {"mark": [last_row // TILE], "list_rows": [last_row // TILE], "unjoin": [count - 1]}
        chosen["finish"] = 0, 1, 1 + last_row // BLOCK
        return [range(block, block + 1) for block in chosen[name]] if name in chosen else [range(count)]

    assert_last_frame_right(backend_running(blocks), joint)


def assert_last_frame_right(backend, joint):
    """With no labels every frame is on the one path, so the last frame's gradient is its own softmax's."""
    grads = fused_step(backend, joint._asdict(), chunk_bytes=2**40, wanted=(True, False, False, False))[1]
    last = joint._replace(
        encoder_out=joint.encoder_out[:, -1:], predictor_out=joint.predictor_out[:, :1], logit_lengths=[1]
    )
    np.testing.assert_allclose(grads["encoder_out"][:, -1:], unfused(last, blank=-1, activation="tanh")[1][0], 1e-4)


@pytest.mark.parametrize(("batch", "frames"), [(2**20 + 1, 1), (1, 2**20 + 1)], ids=["many cells", "many frames"])
def test_the_hidden_layer(batch, frames):
    size, rng = 2**12, np.random.default_rng(0)
    cells = np.arange(batch * frames)[-batch:]
    encoder, predictor, hidden, d_hidden, d_encoder, d_predictor = (
        emulator.sparse((*rows, size), np.float32)
        for rows in ((batch, frames), (batch, 1), (batch,), (batch,), (batch, frames), (batch, 1))
    )
    encoder[-1, -1], predictor[-1, -1], d_hidden[-1] = rng.standard_normal((3, size))

    def blocks(name, count):
        return [range(count - 1, count)] + [range(batch - 1, batch)] * (name == "unjoin")

    backend, joiner = backend_running(blocks), Joiner(encoder, predictor, "tanh")
    selection = Selection(cells, cells, np.arange(1, batch + 1), emulator.sparse((batch, frames), np.int32))
    backend.join(joiner, selection, hidden)
    backend.unjoin(joiner, Chunk(selection, hidden, None), d_hidden, d_encoder, d_predictor)
    true = np.tanh(encoder[-1, -1].astype(np.float64) + predictor[-1, -1])
    assert_close(hidden[-1], true)
    for total in (d_encoder, d_predictor):
        assert_close(total[-1, -1], d_hidden[-1] * (1 - true**2))
