"""The drop-in for fast_rnnt and k2, against their recorded results and a plain recursion."""

import contextlib
import itertools

import numpy as np
import pytest
import torch

from cupy_rnnt.compat import fast_rnnt, k2
from support.peer_vectors import Vector, assert_grad, assert_loss, check, grad_of, live_cells, live_labels

TYPES = ["regular", "modified", "constrained"]
PRUNED = [*(f"fast_rnnt_pruned_{name}" for name in TYPES), "k2_pruned_hat"]


@pytest.fixture
def load(torch_backend):
    with torch_backend.active():
        yield lambda *arguments: Vector(torch_backend, *arguments)


def options_of(vector, *names):
    shared = {"termination_symbol": vector.options["blank"], "boundary": vector["boundary"], "reduction": "none"}
    return shared | vector.pick("rnnt_type", "delay_penalty", *names)


def assert_posteriors(posteriors, vector):
    assert_grad(posteriors, (vector["px_grad"], vector["py_grad"]))


def poisoned(tensor, live, junk=torch.nan):
    return tensor.detach().masked_fill(~live, junk).requires_grad_(tensor.is_floating_point())


@pytest.mark.parametrize("name", ["regular_delay", "modified", "constrained"])
def test_whole_joiner(load, name):
    vector = load(f"fast_rnnt_{name}")
    options = options_of(vector)
    check(vector, lambda name: lambda *batch: k2.rnnt_loss(*batch[:2], **options | {"reduction": name}))


@pytest.mark.parametrize("name", ["simple", "smoothed"])
def test_additive_joiners(load, name):
    vector = load(f"fast_rnnt_{name}")
    function, options = getattr(fast_rnnt, f"rnnt_loss_{name}"), options_of(vector, "lm_only_scale", "am_only_scale")
    lm, am, symbols = vector.leaf("lm"), vector.leaf("am"), vector["targets"]
    assert_loss(function(lm, am, symbols, **options), vector["loss"])
    options |= {"reduction": "mean", "return_grad": True}
    loss, posteriors = function(lm, am, symbols, **options)
    assert_loss(loss, vector["loss"].mean())
    assert_grad(torch.autograd.grad(3 * loss, (lm, am)), (vector["grad_lm"], vector["grad_am"]))
    assert_posteriors(posteriors, vector)  # After backward, and not scaled by the reduction.
    assert not any(posterior.requires_grad for posterior in posteriors)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_posteriors(function(lm, am, symbols, **options)[1], vector)


@pytest.mark.parametrize("case", ["regular_", "modified_", "widened_", "capped_"])
def test_prune_ranges(load, case):
    vector = load("fast_rnnt_prune_ranges", case)
    with pytest.warns(UserWarning, match="4 wide") if case == "widened_" else contextlib.nullcontext():
        ranges = k2.get_rnnt_prune_ranges(
            vector["px_grad"], vector["py_grad"], vector["boundary"], vector.options["s_range"][case]
        )
    torch.testing.assert_close(ranges, vector["ranges"])


@pytest.mark.parametrize("name", PRUNED)
def test_pipeline(load, name):
    vector = load(name)
    lm, am, symbols = vector.leaf("lm"), vector.leaf("am"), vector["targets"].long()
    simple, posteriors = k2.rnnt_loss_simple(lm, am, symbols, **options_of(vector), return_grad=True)
    assert_loss(simple, vector["simple_loss"])
    assert_posteriors(posteriors, vector)
    ranges = k2.get_rnnt_prune_ranges(*posteriors, vector["boundary"], vector.options["s_range"])
    assert torch.equal(ranges, vector["ranges"])
    am_pruned, lm_pruned = k2.do_rnnt_pruning(am, lm, ranges)
    assert torch.equal(am_pruned, vector["am_pruned"])
    assert torch.equal(lm_pruned, vector["lm_pruned"])
    logits = 3 * torch.tanh(am_pruned + lm_pruned)
    loss = k2.rnnt_loss_pruned(logits, symbols, ranges, **options_of(vector, "use_hat_loss"))
    assert_loss(loss, vector["loss"])
    grads = torch.autograd.grad(loss.sum(), (logits, lm, am))
    assert_grad(grads, (vector["grad"], vector["grad_lm"], vector["grad_am"]))


@pytest.mark.parametrize("name", PRUNED[:3])
def test_a_whole_joiner_and_a_full_band_give_the_same_posteriors(load, name):
    vector = load(name)
    logits, symbols = vector["am"][:, :, None] + vector["lm"][:, None], vector["targets"]
    logits = poisoned(logits, live_cells(logits, vector["logit_lengths"], vector["target_lengths"])[..., None])
    am = vector.leaf("am")
    grad_am = grad_of(k2.rnnt_loss_simple(vector["lm"], am, symbols, **options_of(vector)), am)
    ranges = torch.arange(logits.shape[2], device=logits.device).expand(logits.shape[:3])
    for loss, posteriors in (
        fast_rnnt.rnnt_loss(logits, symbols, **options_of(vector), return_grad=True),
        fast_rnnt.rnnt_loss_pruned(logits, symbols, ranges, **options_of(vector), return_grad=True),
    ):
        assert_loss(loss, vector["simple_loss"])
        assert_grad(grad_of(loss, logits).sum(2), grad_am)
        assert_posteriors(posteriors, vector)


@pytest.mark.parametrize("name", PRUNED[:3])
def test_a_bands_posteriors_are_those_of_a_lattice_that_is_dead_outside_it(load, name):
    vector = load(name)
    band, symbols, ranges = vector["logits"], vector["targets"], vector["ranges"]
    whole = band.new_full((*band.shape[:2], symbols.shape[1] + 1, band.shape[3]), -torch.inf)
    whole.scatter_(2, ranges[..., None].expand_as(band), band)
    options = options_of(vector) | {"return_grad": True}
    assert_grad(k2.rnnt_loss_pruned(band, symbols, ranges, **options), k2.rnnt_loss(whole, symbols, **options))


@pytest.mark.parametrize("name", ["fast_rnnt_pruned_constrained", "k2_pruned_hat"])
def test_junk_in_a_bands_padding(load, name):
    vector = load(name)
    frames, counts, ranges = vector["logit_lengths"], vector["target_lengths"], vector["ranges"]
    in_time = live_labels(ranges, frames)[:, :, None]
    logits = poisoned(vector["logits"], (in_time & (ranges <= counts[:, None, None]))[..., None])
    symbols = poisoned(vector["targets"], live_labels(vector["targets"], counts), -100)
    options = options_of(vector, "use_hat_loss") | {"boundary": vector["boundary"].tolist(), "return_grad": True}
    loss, posteriors = k2.rnnt_loss_pruned(logits, symbols, poisoned(ranges, in_time, 999), **options)
    assert_loss(loss, vector["loss"])
    assert_grad(grad_of(loss, logits), vector["grad"])
    assert_grad(posteriors[0].sum((1, 2)), counts.float())


@pytest.mark.parametrize("scales", [(0.0, 0.0), (0.25, 0.0), (0.0, 0.2), (0.5, 0.5)])
def test_junk_in_the_padding_of_am_and_lm(load, scales):
    vector = load("fast_rnnt_smoothed")
    frames, counts = vector["logit_lengths"], vector["target_lengths"]
    lm, am, symbols = vector.leaf("lm"), vector.leaf("am"), vector["targets"]
    junk = (
        lm if scales[1] else poisoned(lm, live_labels(lm, counts + 1)[..., None]),
        poisoned(am, live_labels(am, frames)[..., None]),
        poisoned(symbols, live_labels(symbols, counts), 10**6),
    )
    results = []
    for inputs in ((lm, am, symbols), junk):
        loss = k2.rnnt_loss_smoothed(*inputs, 0, *scales, vector["boundary"])
        results.append((loss, *torch.autograd.grad(loss, inputs[:2])))
    assert_grad(*results)


@pytest.mark.parametrize("junk", [torch.nan, torch.inf, -torch.inf])
def test_rows_of_lm_that_are_not_finite_are_left_out_of_the_unigram(load, junk):
    vector = load("fast_rnnt_smoothed")
    lm, am, options = vector.leaf("lm"), vector.leaf("am"), {"boundary": vector["boundary"], "reduction": "none"}
    results = []
    for side in (lm, torch.nn.functional.pad(lm, (0, 0, 0, 2), value=junk)):
        losses = k2.rnnt_loss_smoothed(side, am, vector["targets"], 0, **options)
        results.append((losses, *torch.autograd.grad(losses.sum(), (lm, am))))
    assert_grad(*results)
    broken = lm.detach().clone()
    broken[0, 0, 0] = torch.nan
    losses = k2.rnnt_loss_smoothed(broken, am, vector["targets"], 0, **options)
    assert losses.isnan().tolist() == [True] + [False] * (len(lm) - 1)


@pytest.mark.filterwarnings("ignore:.*blank")
def test_a_label_equal_to_the_blank_keeps_its_own_posterior(torch_backend):
    am, lm = (torch_backend.put(np.random.default_rng(0).normal(size=(1, rows, 4))) for rows in (5, 3))
    logits, symbols = am[:, :, None] + lm[:, None], [0, 2]
    scores = logits[0].cpu().log_softmax(2)
    px = torch.nn.functional.pad(scores[:, [0, 1], symbols].T, (0, 1), value=-1e9).requires_grad_()
    py = scores[:, :, 0].T.clone().requires_grad_()
    expected = torch.autograd.grad(plain_recursion(px, py, 2, 5), (px, py))
    with torch_backend.active():
        for function, floats in ((k2.rnnt_loss, [logits]), (k2.rnnt_loss_simple, [lm, am])):
            _, found = function(*floats, [symbols], 0, return_grad=True)
            torch.testing.assert_close([part[0].cpu() for part in found], expected)


@pytest.mark.parametrize("scales", [(0.25, 0.1), (1.0, 0.0)])
def test_a_forbidden_class_changes_nothing(load, scales):
    vector = load("fast_rnnt_smoothed")
    lm, am = vector.leaf("lm"), vector.leaf("am")
    results = []
    for extra in (0, 1):
        sides = (torch.nn.functional.pad(side, (0, extra), value=-torch.inf) for side in (lm, am))
        loss = k2.rnnt_loss_smoothed(*sides, vector["targets"], 0, *scales, vector["boundary"])
        results.append((loss, grad_of(loss, lm)))
    assert_grad(*results)


def test_hat_with_the_blank_last_and_in_k2s_argument_order(load):
    vector = load("k2_pruned_hat")
    logits = vector.leaf()
    arguments = logits.roll(-1, 3), vector["targets"] - 1, vector["ranges"], -1, vector["boundary"], "regular", -1.0
    loss = k2.rnnt_loss_pruned(*arguments, "none", True)
    assert_loss(loss, vector["loss"])
    assert_grad(grad_of(loss, logits), vector["grad"])
    assert isinstance(fast_rnnt.rnnt_loss_pruned(*arguments, "none", True), tuple)


def test_half_types(load):
    vector = load("k2_pruned_hat")
    lm, am, logits = (vector[key].bfloat16() for key in ("lm", "am", "logits"))
    symbols, options = vector["targets"], options_of(vector) | {"return_grad": True}
    for function, floats, rest in (
        (k2.rnnt_loss_smoothed, (lm, am), {}),
        (k2.rnnt_loss_pruned, (logits,), {"ranges": vector["ranges"]}),
        (k2.rnnt_loss_pruned, (logits,), {"ranges": vector["ranges"], "use_hat_loss": True}),
    ):
        with torch.autocast(lm.device.type, torch.bfloat16):
            half = function(*floats, symbols, **options, **rest)
        torch.testing.assert_close(half, function(*(x.float() for x in floats), symbols, **options, **rest))


def test_peaks_that_disagree(torch_backend):
    am, lm = np.zeros((2, 1, 3, 4), np.float32)
    am[..., 1] = lm[..., 2] = 120
    am, lm = torch_backend.put(am), torch_backend.put(lm)
    with torch_backend.active():
        assert_loss(k2.rnnt_loss_simple(lm, am, [[1, 3]], 0), k2.rnnt_loss(am[:, :, None] + lm[:, None], [[1, 3]], 0))


@pytest.mark.parametrize("rnnt_type", TYPES)
@pytest.mark.parametrize(("batch", "labels"), [(2, 0), (2, 2), (0, 2)])
def test_empty_targets_and_batches(load, rnnt_type, batch, labels):
    vector = load("fast_rnnt_simple")
    lm, am = vector.leaf("lm")[:batch, : labels + 1], vector.leaf("am")[:batch]
    symbols, boundary = vector["targets"][:batch, :labels], torch.tensor([0, 0, 0, 14]).expand(batch, 4)
    options = {"boundary": boundary if labels else None, "rnnt_type": rnnt_type, "reduction": "none"}
    expected = -(am + lm[:, :1]).log_softmax(2)[:, :, 0].sum(1)
    loss, posteriors = k2.rnnt_loss_simple(lm, am, symbols, 0, **options, return_grad=True)
    assert_loss(loss, expected)
    ranges = k2.get_rnnt_prune_ranges(*posteriors, options["boundary"], 2)
    logits = sum(k2.do_rnnt_pruning(am, lm, ranges))
    assert_loss(k2.rnnt_loss_pruned(logits, symbols, ranges, 0, **options), expected)
    others = k2.rnnt_loss_smoothed(lm, am, symbols, 0, **options)
    others = others + k2.rnnt_loss_pruned(logits, symbols, ranges, 0, **options, use_hat_loss=True)
    assert grad_of(others, lm).isfinite().all()


@pytest.mark.parametrize("use_hat_loss", [False, True])
def test_a_band_with_no_path(load, use_hat_loss):
    vector = load("k2_pruned_hat")
    logits, ranges = vector.leaf(), vector["ranges"] - vector["ranges"][:, :, :1]
    options = options_of(vector) | {"return_grad": True, "use_hat_loss": use_hat_loss}
    loss, posteriors = k2.rnnt_loss_pruned(logits, vector["targets"], ranges, **options)
    assert loss.isposinf().all()
    assert not any(tensor.any() for tensor in (grad_of(loss, logits), *posteriors))


def test_pruning_takes_sides_of_different_widths(load):
    vector = load("k2_pruned_hat")
    am, lm = k2.do_rnnt_pruning(vector["am"][..., :5], vector["lm"], vector["ranges"].cpu())
    assert torch.equal(am, vector["am_pruned"][..., :5])
    assert torch.equal(lm, vector["lm_pruned"])


def plain_recursion(px, py, labels, frames):
    lag = py.shape[1] + 1 - px.shape[1]
    total = {(0, 0): px.new_zeros(())}
    for u, t in itertools.product(range(labels + 1), range(frames + 1)):
        ways = [total[u, t - 1] + py[u, t - 1]] if (u, t - 1) in total else []
        ways += [total[u - 1, t - lag] + px[u - 1, t - lag]] if (u - 1, t - lag) in total else []
        if ways:
            total[u, t] = torch.stack(ways).logsumexp(0)
    return total[labels, frames]


@pytest.mark.parametrize("regular", [True, False])
@pytest.mark.parametrize("padded", [True, False])
def test_mutual_information(torch_backend, regular, padded):
    rng = np.random.default_rng(0)
    px, py = (torch_backend.put(rng.normal(size=(4, *s))).requires_grad_() for s in ((3, 5 + regular), (4, 5)))
    sizes = [(3, 5), (2, 3), (0, 4), (2 * regular, 0)] if padded else [(3, 5)] * 4
    boundary = [[0, 0, *size] for size in sizes] if padded else None
    expected = torch.stack([plain_recursion(px[b], py[b], *size) for b, size in enumerate(sizes)])
    posteriors = torch.autograd.grad(expected.sum(), (px, py))
    if regular:  # Every live arc then lies on a path, so the others are padding.
        px, py = poisoned(px, posteriors[0] > 0), poisoned(py, posteriors[1] > 0)
    with torch_backend.active():
        torch.testing.assert_close(k2.mutual_information_recursion(px, py, boundary), expected)
        actual, returned = k2.mutual_information_recursion(px, py, boundary, return_grad=True)
        torch.testing.assert_close(torch.autograd.grad(actual.sum(), (px, py)), posteriors)
    torch.testing.assert_close((actual, returned), (expected, posteriors))


AM, LM, SYMBOLS = torch.zeros(1, 5, 4), torch.zeros(1, 3, 4), [[1, 2]]
BAND, RANGES = torch.zeros(1, 5, 3, 4), torch.arange(3).expand(1, 5, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: k2.rnnt_loss(BAND, SYMBOLS, 0, [[0, 1, 2, 5]]), "nonzero begins are not supported"),
        (lambda: k2.rnnt_loss_simple(LM, AM, SYMBOLS, 0, [[1, 0, 2, 5]]), "nonzero begins are not supported"),
        (lambda: k2.rnnt_loss_simple(LM, AM, SYMBOLS, 0, [[0, 0, 5, 2]]), "labels before frames"),
        (lambda: k2.rnnt_loss_simple(LM, AM, SYMBOLS, 0, [[2, 5]]), r"boundary must have shape \(1, 4\)"),
        (lambda: k2.rnnt_loss_simple(LM, AM, SYMBOLS, 0, [[0, 0, 2, 5.0]]), "boundary must hold integers"),
        (lambda: k2.rnnt_loss_simple(LM, AM, SYMBOLS, 0, None, True), "rnnt_type must be one of"),
        (lambda: k2.rnnt_loss_simple(LM, AM, SYMBOLS, 0, reduction="average"), "reduction must be one of"),
        (lambda: k2.rnnt_loss_simple(LM[0], AM, SYMBOLS, 0), r"lm must be \[B, U \+ 1, V\]"),
        (lambda: k2.rnnt_loss_smoothed(LM, AM, [[1, 4]], 0), r"targets\[0, 1\] is 4"),
        (lambda: k2.rnnt_loss(BAND.numpy(), SYMBOLS, 0), "logits must be a torch.Tensor"),
        (lambda: k2.rnnt_loss_pruned(BAND, [[1, 4]], RANGES, 0, use_hat_loss=True), r"targets\[0, 1\] is 4"),
        (lambda: k2.rnnt_loss_pruned(BAND, SYMBOLS, RANGES + 3, 0), "a band must start at"),
        (lambda: k2.rnnt_loss_pruned(BAND, SYMBOLS, RANGES[..., :2], 0), r"ranges must be \[B, T, R\]"),
        (lambda: k2.rnnt_loss_simple(AM, LM, SYMBOLS, 0), "lm has 5 label positions.*lm comes before am"),
        (lambda: k2.rnnt_loss_simple(AM, LM, SYMBOLS, 0, [[0, 0, 2, 5]]), "lm before am"),
        (lambda: k2.rnnt_loss(BAND, [[1]], 0), "logits has 3 label positions.*pass a boundary"),
        (lambda: k2.rnnt_loss_smoothed(LM, AM, SYMBOLS, 0, torch.tensor([[0, 0, 2, 5]])), "lm_only_scale must be a"),
        (lambda: k2.rnnt_loss_smoothed(LM, AM, SYMBOLS, 0, 0.1, -0.1), "am_only_scale must be finite"),
        (lambda: k2.rnnt_loss_simple(LM, AM, SYMBOLS, 0, delay_penalty=None), "delay_penalty must be a number"),
        (lambda: k2.do_rnnt_pruning(LM, AM, RANGES), "am comes first"),
        (lambda: k2.do_rnnt_pruning(AM, LM[:, :2], RANGES), "from 0 to 2, but lm has 2 rows"),
        (lambda: k2.do_rnnt_pruning(AM, LM, RANGES.float()), "ranges must hold integers"),
        (lambda: k2.get_rnnt_prune_ranges(LM, LM[:, :2], None, 2), "px_grad must be"),
        (lambda: k2.get_rnnt_prune_ranges(LM[:, :2], LM, None, 0), "s_range must be at least 1"),
        (lambda: k2.mutual_information_recursion(LM[:, :2], LM, [[0, 0, 2, 5]]), "room for 2 labels and 4 frames"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_loss_with_no_boundary_compiles_whole():
    compiled = torch.compile(k2.rnnt_loss_simple, fullgraph=True, backend="eager")
    assert compiled(LM, AM, torch.tensor(SYMBOLS), 0) == k2.rnnt_loss_simple(LM, AM, SYMBOLS, 0)
