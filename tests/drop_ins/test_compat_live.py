"""The drop-ins beside the peers that can be installed, and under TorchScript and torch.compile."""

import inspect
import io

import pytest
import torch

from cupy_rnnt.compat import k2, nemo, optimized_transducer, torchaudio, warp_rnnt, warpctc_pytorch, warprnnt_numba
from support.peer_vectors import assert_grad, assert_loss, grad_of

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


def make_batch(device="cpu", frames=6):
    generator = torch.Generator().manual_seed(frames)
    logits = 2 * torch.randn(3, frames, 4, 7, generator=generator)
    targets = torch.randint(1, 4, (3, 3), generator=generator, dtype=torch.int32)
    lengths = torch.tensor([[frames, 2, 4], [2, 3, 0]], dtype=torch.int32)
    return logits.to(device).requires_grad_(), targets.to(device), *lengths.to(device)


def assert_same(ours, theirs, device, their_device="cpu", frames=6):
    results = []
    for loss, batch in ((ours, make_batch(device, frames)), (theirs, make_batch(their_device, frames))):
        value = loss(*batch)
        results.append((value.cpu(), grad_of(value, batch[0]).cpu()))
    assert_loss(results[0][0], results[1][0])
    assert_grad(results[0][1], results[1][1])


def assert_same_signature(ours, theirs):
    pairs = [(ours, theirs), (ours.forward, theirs.forward)] if inspect.isclass(ours) else [(ours, theirs)]
    for pair in pairs:
        mine, peer = ([(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()] for f in pair)
        assert mine == peer


def test_signatures_are_torchaudios():
    peer = pytest.importorskip("torchaudio")
    assert_same_signature(torchaudio.functional.rnnt_loss, peer.functional.rnnt_loss)
    assert_same_signature(torchaudio.transforms.RNNTLoss, peer.transforms.RNNTLoss)


def test_signatures_are_warprnnt_numbas():
    peer = pytest.importorskip("warprnnt_numba.rnnt_loss.rnnt_pytorch")
    assert_same_signature(warprnnt_numba.rnnt_loss, peer.rnnt_loss)
    assert_same_signature(warprnnt_numba.RNNTLossNumba, peer.RNNTLossNumba)


TORCHAUDIO_OPTIONS = [
    {},
    {"blank": 0, "reduction": "sum"},
    {"blank": -2, "clamp": 0.05},
    {"clamp": -1, "reduction": "none", "fused_log_softmax": False},
]


@pytest.mark.parametrize("options", TORCHAUDIO_OPTIONS, ids=str)
def test_beside_torchaudio(torch_backend, options):
    peer = pytest.importorskip("torchaudio")
    with torch_backend.active():
        assert_same(torchaudio.RNNTLoss(**options), peer.transforms.RNNTLoss(**options), torch_backend.device)


@pytest.mark.parametrize(
    "options",
    [{}, {"blank": 6, "reduction": None}, {"fastemit_lambda": 0.2}, {"reduction": "sum", "clamp": 0.05}],
    ids=str,
)
def test_beside_warprnnt_numba(torch_backend, options):
    peer = pytest.importorskip("warprnnt_numba")
    with torch_backend.active():
        assert_same(warprnnt_numba.RNNTLossNumba(**options), peer.RNNTLossNumba(**options), torch_backend.device)


@pytest.mark.parametrize("options", TORCHAUDIO_OPTIONS, ids=str)
def test_scripted_torchaudio(torch_backend, options):
    device, eager = torch_backend.device, torchaudio.RNNTLoss(**options)
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(eager), file)
    function = torch.jit.script(torchaudio.functional.rnnt_loss)
    with torch_backend.active():
        assert_same(torch.jit.load(io.BytesIO(file.getvalue())), eager, device, device)
        assert_same(lambda *batch: function(*batch, **options), eager, device, device)


def test_a_script_optimised_without_gradients_still_gives_them(torch_backend):
    def step(logits, targets, frames, counts):
        return torchaudio.functional.rnnt_loss(logits.tanh() * 2, targets, frames, counts, blank=0)

    device, scripted = torch_backend.device, torch.jit.script(step)
    logits, *rest = make_batch(device)
    with torch_backend.active():
        for _ in range(3):
            scripted(logits.detach(), *rest)
            with torch.no_grad():
                scripted(logits, *rest)
        for _ in range(3):
            assert_same(scripted, step, device, device)


def test_a_script_refuses_an_unknown_reduction():
    with pytest.raises(torch.jit.Error, match=r"reduction must be one of .*'average'"):
        torch.jit.script(torchaudio.RNNTLoss(reduction="average"))(*make_batch())


def test_a_trace_made_without_gradients_still_gives_them():
    logits, *rest = make_batch()
    eager = torchaudio.RNNTLoss()
    assert_same(torch.jit.trace(eager, (logits.detach(), *rest)), eager, "cpu")


def compiled(loss, **options):
    torch.compiler.reset()
    return torch.compile(loss, backend="aot_eager", **options)


def test_compiled_torchaudio_serves_every_shape(torch_backend):
    device, eager = torch_backend.device, torchaudio.RNNTLoss(clamp=0.1)
    loss = compiled(eager, fullgraph=True, dynamic=True)
    with torch_backend.active():
        assert_same(loss, eager, device, device)
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_same(loss, eager, device, device, frames=9)


@pytest.mark.parametrize(
    "eager",
    [
        nemo.RNNTLoss(6, "mean", loss_kwargs={"fastemit_lambda": 0.1}),
        nemo.TDTLossNumba(4, [0, 1], sigma=0.05),
        nemo.MultiblankRNNTLossNumba(6, [2]),
        lambda *batch: warp_rnnt.rnnt_loss(*batch, True, "mean"),
        lambda *batch: optimized_transducer.transducer_loss(*batch, 0, False),
    ],
    ids=["nemo", "tdt", "multiblank", "warp_rnnt", "optimized_transducer"],
)
def test_the_others_compile_whole(eager):
    assert_same(compiled(eager, fullgraph=True), eager, "cpu")


def test_those_that_read_their_lengths_compile_in_pieces():
    def step(logits, targets, frames, counts):
        boundary = torch.stack([0 * counts, 0 * counts, counts, frames], dim=1)
        am, lm = logits[:, :, 0], logits[:, 0]
        simple, posteriors = k2.rnnt_loss_smoothed(lm, am, targets, 0, boundary=boundary, return_grad=True)
        ranges = k2.get_rnnt_prune_ranges(*posteriors, boundary, 3)
        pruned = k2.rnnt_loss_pruned(logits[:, :, :3], targets, ranges, 0, boundary, use_hat_loss=True)
        return simple + pruned + warpctc_pytorch.CTCLoss()(am.transpose(0, 1), [1, 2, 3], frames, [2, 1, 0])

    torch.compiler.reset()
    assert_same(torch.compile(step, backend="eager"), step, "cpu")
