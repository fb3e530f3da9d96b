"""The operators under ``torch.compile`` and ``opcheck``."""

import pytest
import sympy
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import cupy_rnnt.torch as losses
from cupy_rnnt._core.options import Options
from cupy_rnnt._core.specs import Spec
from cupy_rnnt._losses import fused
from cupy_rnnt._losses.chunks import MODEL
from cupy_rnnt.torch import _operators
from cupy_rnnt.torch._functional import tensors as named
from support.front_ends import all_backends
from support.torch_steps import EACH, STEPS, TDT_LOSS, assert_near, logits_of, run, tensors

# No two axes of the first batch are equal, or the compiler would assume that they always are.
BATCHES = [((7, 5, 6), (4, 2, 0)), ((9, 8, 2, 6), (3, 6, 1, 2)), ((3, 4), (2, 2))]


@pytest.fixture(autouse=True)
def fresh_compiler():
    """PyTorch's cache of traced graphs does not notice a change in an operator's backward pass."""
    torch.compiler.reset()
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


@pytest.fixture(params=[b for b in all_backends() if b.is_torch and not b.is_emulated], ids=repr)
def batches(request):
    """The emulator would trace the CPU's graphs again. ``opcheck`` compares its results with what they assume."""
    return [tensors(request.param, *batch) for batch in BATCHES]


def summed(encoder, predictor, *_):
    """Logits with no layer: tracing a matmul over four dynamic axes takes longer than all the losses."""
    return encoder[:, :, None] + predictor[:, None]


def plain(*inputs):
    return losses.rnnt_loss(summed(*inputs), *inputs[4:], **EACH)


def tdt(*inputs):
    return TDT_LOSS(summed(*inputs), *inputs[4:])


TRACED = {**STEPS, "plain": plain, "tdt": tdt}


def assert_compiles_once(step, batches, backend="aot_eager", tolerance=2e-6):
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=backend)
    for index, inputs in enumerate(batches):
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            result = run(compiled, inputs)
        assert_near(result, run(step, inputs), tolerance)
    return compiled


@pytest.mark.parametrize("step", TRACED.values(), ids=TRACED)
def test_one_graph_serves_every_shape(batches, step):
    assert_compiles_once(step, batches)


@pytest.mark.parametrize("band_width", [0, 3])
def test_the_fused_results_sizes_are_plain_arithmetic(band_width):
    """PyTorch 2.8 hands a size's other operand to SymPy as it is, and SymPy does not multiply by a bool."""

    def saved_bytes(frames):
        shapes = {"encoder_out": (2, frames, 8), "predictor_out": (2, 5, 8), "weight": (9, 8), "targets": (2, 4)}
        shapes |= {"band_starts": (2, frames)} if band_width else {}
        specs = {name: Spec(shape, "float32") for name, shape in shapes.items()}
        problem = fused.LOSS.describe(specs, Options(blank=0, save=True, band_width=band_width))
        return fused.LOSS.results(problem)["ledger"].shape[0]

    frames = sympy.Symbol("frames", integer=True)
    assert saved_bytes(frames).subs(frames, 7) == saved_bytes(7) > 0


def test_the_default_backend(batches):
    def step(*inputs):
        return sum(TRACED[name](*inputs) for name in ("plain", "tdt", "pruned", "ctc"))

    assert_compiles_once(step, batches, "inductor", 2e-5)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_step_draws_a_new_seed_and_keeps_it_for_backward(batches, backend):
    """With no activation, bias or labels, the loss is linear in the weight, and so equals weight . gradient."""

    def step(encoder, predictor, weight, bias, *transcripts):
        options = {"blank": -1, "activation": "identity", "from_log_probs": True, "dropout": 0.5}
        return losses.joint_rnnt_loss(encoder, predictor, weight, None, *transcripts, **options)

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=backend)

    def loss_of(inputs):
        loss = compiled(*inputs[:6], torch.zeros_like(inputs[6]))
        (grad,) = torch.autograd.grad(loss, inputs[2])
        assert loss.item() == pytest.approx((grad * inputs[2]).sum().item(), abs=1e-4)
        return loss.item()

    torch.manual_seed(0)
    first = loss_of(batches[0])
    with torch.compiler.set_stance("fail_on_recompile"):
        assert loss_of(batches[0]) != first
        loss_of(batches[1])
        torch.manual_seed(0)
        assert loss_of(batches[0]) == first


def test_packed_logits_and_numeric_options(batches):
    def step(logits, *transcripts):
        options = {"fastemit_lambda": 0.01, "delay_penalty": 0.1, "clamp": 0.5, "zero_infinity": True}
        return losses.rnnt_loss(logits, *transcripts, blank=-1, reduction="token_mean", **options)

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, inputs in enumerate(batches):
        logits = packed(inputs).detach().requires_grad_()
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            results = [function(logits, *inputs[4:]) for function in (compiled, step)]
        assert_near(*([loss, *torch.autograd.grad(loss, logits)] for loss in results))


def packed(inputs):
    cells = zip(logits_of(*inputs[:4]), inputs[5].tolist(), inputs[6].tolist(), strict=True)
    return torch.cat([logits[:frames, : labels + 1].flatten(0, 1) for logits, frames, labels in cells])


def test_autocast_inside_a_compiled_step(batches):
    def step(*inputs):
        with torch.autocast(inputs[0].device.type, torch.bfloat16):
            halves = inputs[0].bfloat16(), inputs[1].bfloat16(), *inputs[2:]
            return plain(*halves) + STEPS["joint"](*halves)

    assert_compiles_once(step, batches[:2], tolerance=2**-8)


def test_alignment_and_evaluation_compile(batches):
    def evaluate(*inputs):
        logits = summed(*inputs)
        best = losses.rnnt_align(logits, *inputs[4:], blank=-1)
        occupancy = losses.rnnt_occupancy(logits, *inputs[4:], blank=-1)
        return best.frames, best.scores, occupancy, plain(*inputs), STEPS["joint"](*inputs)

    compiled = torch.compile(evaluate, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.no_grad():
        for inputs in batches[:2]:
            assert_near(compiled(*inputs), evaluate(*inputs))


def gaps_of(inputs):
    return torch.arange(inputs[1].shape[1], device=inputs[1].device).expand(inputs[1].shape[:2]) % 2 == 0


class Aligners(torch.nn.Module):
    def forward(self, *inputs):
        gapped = {"blank": -1, "gaps": gaps_of(inputs), "gap_penalty": 0.5}
        found = (
            losses.rnnt_align(summed(*inputs), *inputs[4:], **gapped),
            losses.ctc_align(inputs[0], *inputs[4:], **gapped),
            losses.joint_rnnt_align(*inputs, **gapped, activation="tanh", piece_frames=3),
        )
        return tuple(x for best in found for x in (best.frames, best.scores, best.durations, best.label_scores))


def test_gaps_and_pieces_compile_and_export(batches):
    compiled = torch.compile(Aligners(), fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.no_grad():
        for inputs in batches[:2]:
            torch.testing.assert_close(compiled(*inputs), Aligners()(*inputs))
        torch.testing.assert_close(
            torch.export.export(Aligners(), tuple(inputs)).module()(*inputs), Aligners()(*inputs)
        )


def test_a_compiled_step_still_checks_its_labels(batches):
    compiled = assert_compiles_once(STEPS["ctc"], batches[:1])
    batches[0][4][1, 0] = 99
    with pytest.raises(ValueError, match=r"targets\[1, 0\] is 99"):
        compiled(*batches[0])


class Recorder(TorchDispatchMode):
    """Collects the calls of the package's operators."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "cupy_rnnt":
            self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))


def every_call(inputs):
    """Use each operator in each way that changes the shapes or types of its results."""
    transcripts, logits = inputs[4:], logits_of(*inputs[:4])
    starts = torch.zeros(logits.shape[:2], dtype=torch.int32, device=logits.device)
    for name in ("tdt", "dropout", "pruned", "ctc"):
        run(STEPS[name], inputs)
    losses.rnnt_loss(packed(inputs).half(), *transcripts, blank=-1).backward()
    losses.rnnt_loss(logits.detach().double(), *transcripts, **EACH)
    frozen = inputs[0].bfloat16(), inputs[1].detach(), inputs[2].detach(), None
    losses.joint_rnnt_loss(*frozen, *transcripts, blank=-1, activation="tanh").backward()
    losses.rnnt_align(logits, *transcripts, blank=-1)
    losses.rnnt_occupancy(logits, *transcripts, blank=-1)
    losses.rnnt_occupancy(packed(inputs), *transcripts, blank=-1)
    losses.rnnt_occupancy(logits[:, :, :3], *transcripts, blank=-1, band_starts=starts)
    losses.ctc_align(inputs[0], *transcripts, blank=-1)
    losses.joint_rnnt_occupancy(*inputs, blank=-1, activation="tanh")
    losses.joint_rnnt_align(*inputs, blank=-1, activation="tanh")
    losses.joint_rnnt_align(*inputs, blank=-1, activation="tanh", gaps=gaps_of(inputs), piece_frames=3)
    model = {name: tensor.detach() for name, tensor in zip(MODEL, inputs, strict=False)}
    _operators.released_aligners["joint_alignment"](named(*transcripts, **model), Options(blank=-1))
    for check in (True, False):
        for name in ("align", "alignment"):
            _operators.released_aligners[name](
                named(*transcripts, logits=logits.detach()), Options(blank=-1, check=check)
            )
        _operators.posteriors(named(*transcripts, logits=logits), Options(blank=-1, check=check))
    losses.rnnt_loss(logits, *transcripts, blank=-1, check=False)
    losses.rnnt_align(logits, *transcripts, blank=-1, check=False)
    losses.rnnt_occupancy(logits, *transcripts, blank=-1, check=False)
    losses.additive_rnnt_loss(*inputs[:2], *transcripts, blank=-1, check=False).backward()


def operator_names():
    return sorted(name for name in torch._C._dispatch_get_all_op_names() if name.startswith("cupy_rnnt::"))


@pytest.mark.parametrize("name", operator_names())
def test_opcheck(torch_backend, name):
    with torch_backend.active():
        with Recorder() as recorder:
            every_call(tensors(torch_backend))
        calls = [call for call in recorder.calls if call[0].name() == name]
        assert calls
        for operator, arguments in calls:
            fresh = [detached(value, differentiable="gradient" not in name) for value in arguments]
            assert set(torch.library.opcheck(operator, tuple(fresh)).values()) == {"SUCCESS"}


def detached(value, differentiable):
    return value.detach().requires_grad_(differentiable and value.requires_grad) if torch.is_tensor(value) else value
