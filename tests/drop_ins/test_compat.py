"""The drop-ins for the dense and packed losses, against the peers' recorded results."""

import copy
import importlib
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch

import cupy_rnnt.torch as native
from cupy_rnnt.compat import (
    nemo,
    optimized_transducer,
    speechbrain,
    torchaudio,
    warp_rnnt,
    warpctc_pytorch,
    warprnnt_numba,
    warprnnt_pytorch,
)
from support.peer_vectors import Vector, assert_grad, assert_loss, check, grad_of, live_cells, live_labels


@pytest.fixture
def load(torch_backend):
    with torch_backend.active():
        yield lambda *arguments: Vector(torch_backend, *arguments)


@pytest.mark.parametrize("name", ["default", "blank0", "clamp", "logprobs"])
def test_torchaudio(load, name):
    vector = load(f"torchaudio_{name}")
    options = vector.pick("blank", "clamp", "fused_log_softmax")
    check(vector, lambda reduction: torchaudio.RNNTLoss(reduction=reduction, **options))


def test_torchaudio_clips_before_the_upstream_gradient(load):
    vector = load("torchaudio_clamp")
    batch = vector.batch()
    loss = torchaudio.rnnt_loss(*batch, 3, 0.1, "none")
    assert_grad(grad_of(loss * vector["weights"], batch[0]), vector["grad_weighted"])


@pytest.mark.parametrize("clamp", [0, -3, float("inf")])
def test_other_clamps_are_off(load, clamp):
    check(load("torchaudio_default"), lambda reduction: torchaudio.RNNTLoss(-1, clamp, reduction), ["none"])


def test_torchaudio_has_its_submodules():
    from cupy_rnnt.compat.torchaudio.functional import rnnt_loss
    from cupy_rnnt.compat.torchaudio.transforms import RNNTLoss

    assert rnnt_loss is torchaudio.functional.rnnt_loss is torchaudio.rnnt_loss
    assert RNNTLoss is torchaudio.transforms.RNNTLoss is torchaudio.RNNTLoss


@pytest.mark.parametrize("case", ["small_", "big_"])
def test_warprnnt_pytorch_on_its_published_constants(load, case):
    vector = load("published", case)
    batch = vector.batch()
    loss = warprnnt_pytorch.rnnt_loss(*batch, reduction="sum")
    assert loss.dtype == torch.float64
    assert_loss(loss, vector["loss"].sum()[None])
    assert_grad(grad_of(loss, batch[0]), vector["grad"])


def test_warprnnt_pytorch_module(load):
    check(load("numba_plain"), lambda reduction: warprnnt_pytorch.RNNTLoss(5, reduction))


def test_fastemit_in_espnets_fork_changes_the_gradient_only(load):
    vector = load("numba_fastemit")  # Numba's loss has the same gradient, and 1 + lambda times the value.
    batch, options = vector.batch(), vector.pick("blank", "fastemit_lambda")
    module = warprnnt_pytorch.RNNTLoss(reduction="mean", **options)
    for loss in (module(*batch), warprnnt_pytorch.rnnt_loss(*batch, **options)):
        assert_loss(loss, vector["loss_mean"] / 1.05)
        assert_grad(grad_of(loss, batch[0]), vector["grad"] / 3)
    assert warprnnt_pytorch.RNNTLoss().fastemit_lambda == 0


@pytest.mark.parametrize("name", ["plain", "fastemit", "clamp"])
def test_warprnnt_numba(load, name):
    vector = load(f"numba_{name}")
    options = vector.pick("blank", "fastemit_lambda", "clamp")
    check(vector, lambda reduction: warprnnt_numba.RNNTLossNumba(reduction=reduction, **options))
    with torch.no_grad():
        assert_loss(warprnnt_numba.rnnt_loss(*vector.batch(), **options), vector["loss_mean"])


def test_an_unknown_reduction_is_refused(load):
    vector = load("numba_plain")
    functions = torchaudio.rnnt_loss, warp_rnnt.rnnt_loss, warprnnt_numba.rnnt_loss, warprnnt_pytorch.rnnt_loss
    for loss in (*functions, optimized_transducer.TransducerLoss(5, "average")):
        options = {"from_log_softmax": False} if isinstance(loss, torch.nn.Module) else {"reduction": "average"}
        with pytest.raises(ValueError, match="reduction must be one of"):
            loss(*vector.batch(), **options)


def test_the_reduction_is_read_at_each_call(load):
    vector = load("numba_plain")
    module = nemo.RNNTLossNumba(blank=5)
    module.reduction = None
    keywords = dict(zip(["acts", "labels", "act_lens", "label_lens"], vector.batch(), strict=True))
    assert_loss(module(**keywords), vector["loss"])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_give_a_float32_loss(load, dtype):
    logits, *rest = load("torchaudio_blank0").batch()
    half = logits.detach().to(dtype).requires_grad_()
    for loss in (torchaudio.RNNTLoss(0), warprnnt_pytorch.RNNTLoss(), nemo.RNNTLossNumba(fastemit_lambda=0.1)):
        result = loss(half, *rest)
        assert (result.dtype, grad_of(result, half).dtype) == (torch.float32, dtype)
        assert_loss(result, loss(half.float(), *rest))


@pytest.mark.parametrize(
    "module",
    [torchaudio.RNNTLoss(), warprnnt_pytorch.RNNTLoss(5), nemo.RNNTLossNumba(5), nemo.RNNTLoss(5)],
    ids=lambda module: type(module).__module__,
)
def test_what_the_strict_peers_refuse_is_accepted(load, module):
    vector = load("numba_plain")
    logits, targets, frames, counts = vector.batch()
    padded = torch.nn.functional.pad(logits, (0, 0, 0, 2, 0, 1), value=torch.nan).mT.contiguous().mT
    targets = torch.nn.functional.pad(targets.long(), (0, 3), value=-100)
    loss = pickle.loads(pickle.dumps(copy.deepcopy(module)))(padded, targets, frames.cpu().long(), counts.tolist())
    assert_loss(loss.sum(), vector["loss"].mean())
    assert_grad(grad_of(loss, logits), vector["grad"] / 3)


@pytest.mark.parametrize("form", ["dense", "gather", "two_columns", "compact"])
def test_warp_rnnt(load, form):
    vector = load("numba_fastemit")
    logits, targets, frames, counts = vector.batch()
    scores, options = logits.log_softmax(3), {"gather": form == "gather"}
    if form == "two_columns":
        columns = torch.nn.functional.pad(targets.long()[:, None, :, None], (1, 0, 0, 1))
        scores, options = scores.gather(3, columns.expand(-1, logits.shape[1], -1, -1)), {"blank": -1}
    if form == "compact":
        scores, targets = scores[live_cells(logits, frames, counts)], targets[live_labels(targets, counts)]
        options = {"compact": True}
    loss = warp_rnnt.rnnt_loss(scores, targets, frames, counts, fastemit_lambda=0.05, **options)
    assert_loss(loss, vector["loss"] / 1.05)
    assert_grad(grad_of(loss, logits), vector["grad"])


def test_warp_rnnt_does_not_normalise(load):
    check(load("torchaudio_logprobs"), lambda reduction: lambda *batch: warp_rnnt.rnnt_loss(*batch, False, reduction))


@pytest.mark.parametrize(("reduction", "reduce"), [(None, torch.clone), ("sum", torch.sum), ("mean", torch.mean)])
def test_warp_rnnt_averages_frames_before_reducing(load, reduction, reduce):
    vector = load("torchaudio_logprobs")
    scores, targets, frames, counts = vector.batch()
    loss = warp_rnnt.rnnt_loss(scores, targets, frames.cpu(), counts, True, reduction)
    assert_loss(loss, reduce(vector["loss"] / frames))
    scale = frames[:, None, None, None] * (3 if reduction == "mean" else 1)
    assert_grad(grad_of(loss, scores), vector["grad"] / scale)


def test_warp_rnnt_explains_its_negative_blank(load):
    with pytest.raises(ValueError, match=r"two scores per cell.*pass blank=7"):
        warp_rnnt.rnnt_loss(*load("torchaudio_logprobs").batch(), blank=-1)


def test_optimized_transducer_one_symbol_per_frame(load):
    vector = load("optimized_transducer_one_sym")
    check(vector, lambda name: lambda *batch: optimized_transducer.TransducerLoss(0, name)(*batch, False, True))
    logits = vector.leaf()[:6]
    loss = optimized_transducer.transducer_loss(logits, [[1, 2]], [2], [2], 0, False, one_sym_per_frame=True)
    assert loss == torch.inf
    assert not grad_of(loss, logits).any()
    assert torch.equal(logits, vector["logits"][:6])


@pytest.mark.parametrize("name", ["blank0", "logprobs"])
def test_optimized_transducer(load, name):
    vector = load(f"torchaudio_{name}")
    logits, targets, frames, counts = vector.batch()
    packed = logits[live_cells(logits, frames, counts)]
    loss = optimized_transducer.transducer_loss(packed, targets, frames, counts, 0, name == "logprobs")
    assert_loss(loss, vector["loss_mean"])
    assert_grad(grad_of(loss, logits), vector["grad"] / 3)


@pytest.mark.parametrize("name", ["tdt", "tdt_sigma", "tdt_no_zero", "tdt_fastemit_clamp", "multiblank"])
def test_nemo_topologies(load, name):
    vector = load(f"nemo_{name}")
    blank = vector.options["blank"]
    options = vector.pick("durations", "big_blank_durations", "sigma", "omega", "clamp", "fastemit_lambda")
    module, loss_name = (nemo.TDTLossNumba, "tdt") if "tdt" in name else (nemo.MultiblankRNNTLossNumba, f"{name}_rnnt")
    given = dict(options)
    check(vector, lambda reduction: module(blank, reduction=reduction, **options), ["none"])
    check(vector, lambda _: nemo.RNNTLoss(blank, None, loss_name, options), ["none"])
    assert_loss(module(blank, **options)(*vector.batch()), vector["loss"].mean()[None])
    assert options == given


def test_omega_draws_the_regular_loss_once_a_call(load, monkeypatch):
    vector = load("nemo_tdt_fastemit_clamp")
    module = nemo.TDTLossNumba(5, [0, 1, 2], None, fastemit_lambda=0.1, clamp=0.2, sigma=0.05, omega=0.5)
    draws = [0.4, 0.6]
    monkeypatch.setattr(random, "random", draws.pop)
    check(vector, lambda _: module, ["none"])
    logits, *rest = vector.batch()
    loss = module(logits, *rest)
    regular = native.rnnt_loss(logits[..., :6], *rest, blank=5, reduction="none", fastemit_lambda=0.1, clamp=0.2)
    assert not draws
    assert_loss(loss, 1.1 * regular)
    assert_grad(grad_of(loss, logits), grad_of(regular, logits))


def test_fastemit_keeps_an_impossible_utterance_infinite(load):
    logits = load("nemo_tdt_no_zero").leaf()[:1]
    loss = nemo.TDTLossNumba(5, [1, 2, 4], fastemit_lambda=0.1)(logits, [[1, 2, 3]], [3], [3])
    assert loss.tolist() == [torch.inf]
    assert not grad_of(loss, logits).any()


@pytest.mark.parametrize("reduction", ["mean_batch", "mean", "mean_volume", "sum"])
@pytest.mark.parametrize("loss_name", ["default", "warprnnt"])
def test_nemo_reductions(load, reduction, loss_name):
    vector = load("numba_plain")
    logits, targets, frames, counts = vector.batch()
    module = nemo.RNNTLoss(5, reduction, loss_name)
    expected = vector["loss"].sum() if reduction == "sum" else vector[f"loss_nemo_{reduction}"]
    loss = module(log_probs=logits, targets=targets, input_lengths=frames, target_lengths=counts)
    assert_loss(loss, expected)
    divisor = {"mean_batch": 3, "mean": 3 * counts[:, None, None, None], "mean_volume": 8, "sum": 1}[reduction]
    assert_grad(grad_of(loss, logits), vector["grad"] / divisor)

    module.reduction = None  # As NeMo's joiner does when it works in sub-batches.
    parts = [slice(2), slice(2, 3)]
    losses = [module(logits[part], targets[part], frames[part], counts[part]) for part in parts]
    module.reduction = reduction
    assert_loss(module.reduce(losses, [counts[part] for part in parts]), expected)


def test_nemo_counts_an_empty_target_as_one_label(load):
    vector = load("torchaudio_default")
    batch = vector.batch()
    assert (batch[3] == 0).any()
    assert_loss(nemo.RNNTLoss(8, "mean")(*batch), (vector["loss"] / batch[3].clamp(min=1)).mean())
    for reduction in ("mean_batch", "mean", "mean_volume", "sum"):
        assert nemo.RNNTLoss(8, reduction)(*(tensor[:0] for tensor in batch)) == 0


def test_nemo_names_bad_options():
    with pytest.raises(ValueError, match="reduction must be one of 'mean_batch'"):
        nemo.RNNTLoss(5, "average")
    with pytest.raises(ValueError, match=r"loss_name must be one of .*'tdt'"):
        nemo.RNNTLoss(5, loss_name="graph_rnnt")
    with pytest.warns(UserWarning, match="ignores these loss_kwargs: sigma"):
        nemo.RNNTLoss(5, loss_kwargs={"sigma": 0.1, "clamp": 1.0})
    with pytest.raises(ValueError, match="durations is empty"):
        nemo.TDTLossNumba(2)(torch.zeros(1, 1, 1, 3), [[]], [1], [0])


@pytest.mark.parametrize(
    ("size_average", "length_average", "divisor"), [(False, False, 1), (True, False, 4), (False, True, 39), (1, 1, 39)]
)
def test_warpctc(load, size_average, length_average, divisor):
    vector = load("torch_ctc")
    logits, targets, frames, counts = vector.batch()
    labels = targets[live_labels(targets, counts)]
    acts = logits.transpose(0, 1).contiguous()
    module = warpctc_pytorch.CTCLoss(0, size_average, length_average)
    loss = module(acts, labels.cpu(), frames.cpu(), counts.cpu())
    assert_loss(loss, vector["loss_sum"][None] / divisor)
    assert_grad(grad_of(loss, logits) * divisor, vector["grad"])
    for same in (labels, targets):
        assert torch.equal(module(acts, same, frames, counts), loss)


def test_warpctc_unreduced_as_in_espnets_fork(load):
    vector = load("torch_ctc")
    logits, targets, frames, counts = vector.batch()
    batch = logits.transpose(0, 1), targets[live_labels(targets, counts)], frames, counts
    assert_loss(warpctc_pytorch.CTCLoss(size_average=True, reduce=True)(*batch), vector["loss_sum"][None] / 4)
    losses = warpctc_pytorch.CTCLoss(size_average=True, length_average=True, reduce=False)(*batch)
    assert_loss(losses, vector["loss"][:, None])
    assert_grad(grad_of(losses, logits), vector["grad"])


@pytest.mark.parametrize(
    ("module", "name", "default"),
    [(warprnnt_pytorch.RNNTLoss, "fastemit_lambda", 0), (warpctc_pytorch.CTCLoss, "reduce", True)],
)
def test_a_pickle_without_a_later_option_has_its_default(module, name, default):
    old = module()
    delattr(old, name)
    assert getattr(pickle.loads(pickle.dumps(old)), name) == default


@pytest.mark.parametrize(("reduction", "reduce"), [("none", torch.clone), ("sum", torch.sum), ("mean", torch.mean)])
def test_speechbrain_reports_one_scale_and_differentiates_another(load, reduction, reduce):
    vector = load("numba_plain")
    logits, targets, frames, counts = vector.batch()
    loss = speechbrain.transducer_loss(logits, targets, frames / frames.max(), counts / counts.max(), 5, reduction)
    assert_loss(loss, reduce(vector["loss"] / frames))
    assert_grad(grad_of(loss, logits), vector["grad"])


def test_speechbrain_edges():
    logits, whole = torch.zeros(2, 3, 2, 4), torch.ones(2)
    logits[0, :, :, 1] = -torch.inf
    losses = speechbrain.transducer_loss(logits.requires_grad_(), [[1], [1]], whole, whole, 0, "none")
    assert losses.tolist() == pytest.approx([np.inf, -np.log(3 / 4**4) / 3])
    assert grad_of(losses, logits).flatten(1).any(1).tolist() == [False, True]
    with pytest.raises(ValueError, match=r"input_lens holds fractions.*got \[3, 2\]. Divide counts by 3"):
        speechbrain.transducer_loss(logits, [[1], [1]], torch.tensor([3, 2]), whole, 0)


def test_warpctc_small_cases(torch_backend):
    acts = torch_backend.put(np.float32([[[0.1, 0.6, 0.1, 0.1, 0.1]], [[0.1, 0.1, 0.6, 0.1, 0.1]]]))
    module = warpctc_pytorch.CTCLoss()
    with torch_backend.active():
        assert module(acts, [1, 2], [2], [2]).tolist() == pytest.approx([2.462858], abs=1e-6)
        assert_loss(module(acts, [], [2], [0]), -acts.log_softmax(2)[:, :, 0].sum(0))
        assert module(acts, [1, 1], [2], [2]) == torch.inf
        with pytest.raises(ValueError, match="labels holds 3 labels, but their lengths add up to 2"):
            module(acts, [1, 2, 3], [2], [2])
        with pytest.raises(ValueError, match="time first"):
            module(acts.transpose(0, 1), [1, 2], [2], [2])
        with pytest.raises(ValueError, match="cannot be negative"):
            module(acts, [], [2], [-1])


def test_mistaken_arguments_are_named():
    logits, transcripts = torch.zeros(1, 2, 2, 3), ([[1]], [2], [1])
    with pytest.raises(TypeError, match=r"one_sym_per_frame must be True or False; got 'sum'"):
        optimized_transducer.transducer_loss(logits.view(4, 3), *transcripts, 0, False, "sum")
    with pytest.raises(TypeError, match="clamp must be a number"):
        warprnnt_numba.rnnt_loss(logits, *transcripts, clamp="1e-3")
    with pytest.raises(TypeError, match=r"acts must be a torch\.Tensor"):
        warpctc_pytorch.CTCLoss()(np.zeros((2, 1, 3)), [1], [2], [1])
    with pytest.raises(TypeError, match=r"pass fastemit_lambda=0\.001"):
        warprnnt_pytorch.RNNTLoss(0, 0.001)(logits, *transcripts)
    with pytest.warns(UserWarning, match="blank") as caught:
        warprnnt_numba.RNNTLossNumba(blank=1)(logits, *transcripts)
    assert caught[0].filename == __file__


def test_every_module_exports_what_it_lists():
    names = [path.stem for path in Path(nemo.__file__).parent.glob("[a-z]*.py")]
    names = [name for name in names if "tensorflow" not in name]  # That one has an environment of its own.
    assert len(names) == 10
    for name in names:
        module = importlib.import_module(f"cupy_rnnt.compat.{name}")
        assert module.__all__
        assert all(hasattr(module, public) for public in module.__all__)
