"""What a release lets users depend on. ``python -m support.released FOLDER`` records it, from the release's code.

The files are never made again: tests/project/test_released.py holds every later version to them.
"""

import importlib
import inspect
import json
import pickle
import pkgutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import torch

import cupy_rnnt
import cupy_rnnt.compat
import cupy_rnnt.torch as losses
from cupy_rnnt.compat import (
    nemo,
    optimized_transducer,
    torchaudio,
    warpctc_pytorch,
    warprnnt_numba,
    warprnnt_pytorch,
)

DURATIONS = cupy_rnnt.TDT([0, 1, 2], sigma=0.05)


def inputs():
    """The joiner's arguments, by a formula, since a generator's stream may change. The width is also V."""
    shapes = (2, 5, 9), (2, 3, 9), (9, 9), (9,)
    floats = [np.sin(1.7 * np.arange(np.prod(shape)) ** 1.1).reshape(shape) for shape in shapes]
    integers = [[1, 2], [2, 0]], [5, 4], [2, 1]
    return *(torch.tensor(a, dtype=torch.float32, requires_grad=True) for a in floats), *map(torch.tensor, integers)


def stored(encoder, predictor, weight, bias, *transcripts):
    return encoder[:, :, None] + predictor[:, None], *transcripts


def _call_packed(module, *given):
    logits, *transcripts = stored(*given)
    return module(torch.cat([logits[0].flatten(0, 1), logits[1, :4, :2].flatten(0, 1)]), *transcripts, False)


def _call_ctc(module, encoder, predictor, weight, bias, targets, *lengths):
    return module(encoder.transpose(0, 1), torch.tensor([1, 2, 2]), *lengths)


def _call(module, *given):
    return module(*stored(*given))


# Each public module class: how to make one, and how to call it on ``inputs()``.
MODULES = {
    "RNNTLoss": (lambda: losses.RNNTLoss(blank=-1, topology=DURATIONS, fastemit_lambda=0.1, clamp=0.3), _call),
    "torchaudio.RNNTLoss": (lambda: torchaudio.RNNTLoss(clamp=0.3, reduction="sum"), _call),
    "nemo.RNNTLoss": (lambda: nemo.RNNTLoss(5, "mean_volume", "tdt", {"durations": [0, 1, 2]}), _call),
    "nemo.RNNTLoss.warprnnt": (lambda: nemo.RNNTLoss(8, loss_name="warprnnt"), _call),
    "nemo.TDTLossNumba": (lambda: nemo.TDTLossNumba(5, [0, 1, 2], sigma=0.05), _call),
    "nemo.MultiblankRNNTLossNumba": (lambda: nemo.MultiblankRNNTLossNumba(8, [2, 4]), _call),
    "warprnnt_numba.RNNTLossNumba": (lambda: warprnnt_numba.RNNTLossNumba(8, fastemit_lambda=0.1), _call),
    "warprnnt_pytorch.RNNTLoss": (lambda: warprnnt_pytorch.RNNTLoss(8, "sum"), _call),
    "warpctc_pytorch.CTCLoss": (lambda: warpctc_pytorch.CTCLoss(size_average=True), _call_ctc),
    "optimized_transducer.TransducerLoss": (lambda: optimized_transducer.TransducerLoss(8), _call_packed),
}


def _alignment(*given):
    best = losses.rnnt_align(*stored(*given), blank=-1)
    return best.frames, best.scores


# A program for each forward operator.
PROGRAMS = {
    "loss": lambda *given: losses.rnnt_loss(*stored(*given), blank=-1, topology=DURATIONS, clamp=0.3),
    "joint_loss": lambda *given: losses.joint_rnnt_loss(*given, blank=-1, activation="tanh", dropout=0.2, seed=3),
    "additive_emissions": lambda *given: losses.additive_rnnt_loss(*given[:2], *given[4:], blank=-1),
    "band_starts": lambda *given: losses.choose_band_starts(*given[:2], *given[4:], blank=-1, band_width=2),
    "align": _alignment,
    "occupancy": lambda *given: losses.rnnt_occupancy(*stored(*given), blank=-1),
}


def outcome(function):
    """The results on ``inputs()`` and, of a loss, the gradients."""
    given = inputs()
    results = function(*given)
    results = results if isinstance(results, tuple) else (results,)
    if results[0].requires_grad:
        results += torch.autograd.grad(results[0].sum(), given[:4], materialize_grads=True)
    return [result.detach() for result in results]


def _parameters(function):
    return [
        {"name": name, "kind": given.kind.name} | ({} if given.default is given.empty else {"is": repr(given.default)})
        for name, given in inspect.signature(function).parameters.items()
    ]


def signatures(modules):
    """The parameters of everything that the modules export, and of their classes' public methods."""
    found = {}
    for module in map(importlib.import_module, modules):
        for name in module.__all__:
            value = getattr(module, name)
            found[f"{module.__name__}:{name}"] = _parameters(value) if callable(value) else []
            for method in ("forward", "reduce") if inspect.isclass(value) else ():
                if callable(getattr(value, method, None)):
                    found[f"{module.__name__}:{name}.{method}"] = _parameters(getattr(value, method))
    return found


def schemas():
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("cupy_rnnt::")]
    return {name: str(getattr(torch.ops.cupy_rnnt, name.partition("::")[2]).default._schema) for name in sorted(names)}


class _Program(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, encoder, predictor, weight, bias, targets, logit_lengths, target_lengths):
        return self.function(encoder, predictor, weight, bias, targets, logit_lengths, target_lengths)


def _drop_source_paths(script):
    with zipfile.ZipFile(script) as archive:
        members = {name: archive.read(name) for name in archive.namelist() if not name.endswith(".debug_pkl")}
    with zipfile.ZipFile(script, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def record(folder):
    drop_ins = [module.name for module in pkgutil.iter_modules(cupy_rnnt.compat.__path__, "cupy_rnnt.compat.")]
    modules = [
        "cupy_rnnt",
        "cupy_rnnt.torch",
        *(name for name in drop_ins if "._" not in name and "tensorflow" not in name),
    ]
    lines = [f"{json.dumps(name)}: {json.dumps(found)}" for name, found in signatures(modules).items()]
    (folder / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    (folder / "schemas.json").write_text(json.dumps(schemas(), indent=1) + "\n")

    best = losses.rnnt_align(*stored(*inputs()), blank=-1)
    objects = {name: make() for name, (make, _) in MODULES.items()}
    objects |= {"TDT": DURATIONS, "MultiBlank": cupy_rnnt.MultiBlank([2, 4], 0.1), "Alignment.tensors": best}
    objects["Alignment.arrays"] = cupy_rnnt.Alignment(best.frames.numpy(), best.scores.numpy())
    (folder / "objects.pickle").write_bytes(pickle.dumps(objects))

    torch.jit.script(MODULES["torchaudio.RNNTLoss"][0]()).save(folder / "scripted.pt")
    _drop_source_paths(folder / "scripted.pt")
    for name, function in PROGRAMS.items():
        program = torch.export.export(_Program(function), inputs())
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)
        torch.export.save(program, folder / f"{name}.pt2")

    calls = {name: lambda *given, n=name: MODULES[n][1](objects[n], *given) for name in MODULES} | PROGRAMS
    torch.save({name: outcome(call) for name, call in calls.items()}, folder / "results.pt")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
