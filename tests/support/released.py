"""What a release lets users depend on. Its files are made once, and every later version is held to them.

With a checkout of the release first on PYTHONPATH, and tests/ after it, these two record a version::

    python -m support.released CHECKOUT tests/released/N
    python tests/toolkits/test_released_models.py CHECKOUT tests/released/N

Version 1 is commit 68266e6, version 2 is 6f40df1, and version 3 is db07376. A file is recorded only if it holds a name
that no earlier version's file of its kind does: a class, an attribute, an operator or an argument.
"""

import functools
import importlib
import inspect
import io
import json
import pickle
import pickletools
import pkgutil
import re
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import cupy_rnnt
import cupy_rnnt.compat
import cupy_rnnt.torch as losses
from cupy_rnnt.compat import (
    k2,
    nemo,
    optimized_transducer,
    torchaudio,
    warpctc_pytorch,
    warprnnt_numba,
    warprnnt_pytorch,
)
from cupy_rnnt.toolkits import Word
from cupy_rnnt.torch._adapter import joint_rnnt_loss_with_adapter
from support import ROOT

VERSIONS = sorted((ROOT / "tests" / "released").iterdir())
DURATIONS = cupy_rnnt.TDT([0, 1, 2], sigma=0.05)
WORD = {"text": "Café,", "start": 0.25, "end": 0.5, "score": -0.125, "spoken": True, "offset": 7, "spelling": "cafe,"}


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


def _call_joint(module, encoder, predictor, weight, bias, *transcripts):
    layer = torch.nn.Linear(9, 9)
    layer._parameters.update(weight=weight, bias=bias)  # As functional_call does, so that any tensors will do.
    return module.eval()(encoder, predictor, layer, *transcripts)


def _call(module, *given):
    return module(*stored(*given))


# Each public module class: how to make one, and how to call it on ``inputs()``.
MODULES = {
    "RNNTLoss": (lambda: losses.RNNTLoss(blank=-1, topology=DURATIONS, fastemit_lambda=0.1, clamp=0.3), _call),
    "JointRNNTLoss": (
        lambda: losses.JointRNNTLoss(blank=-1, activation="tanh", dropout=0.2, topology=DURATIONS, delay_penalty=0.1),
        _call_joint,
    ),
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


def _loss(*given, **options):
    return losses.rnnt_loss(*stored(*given), blank=-1, topology=DURATIONS, clamp=0.3, **options)


def _joint_loss(*given, **options):
    return losses.joint_rnnt_loss(*given, blank=-1, activation="tanh", **options)


def _additive_loss(*given, **options):
    return losses.additive_rnnt_loss(*given[:2], *given[4:], blank=-1, **options)


def _occupancy(*given, **options):
    return losses.rnnt_occupancy(*stored(*given), blank=-1, **options)


def _with_gaps(align, *given, **options):
    gaps = torch.arange(3).expand(2, 3) != 1
    return tuple(vars(align(*given, blank=-1, gaps=gaps, gap_penalty=0.5, **options)).values())


def _joint_loss_with_adapter(*given):
    """The adapter's weight is 0, so that no mask decides the results."""
    model, adapter = given[:4], torch.zeros_like(given[2])
    return joint_rnnt_loss_with_adapter(*model, adapter, 0.25, *given[4:], seed=3, blank=-1, activation="tanh")


def _posteriors(*given):
    loss, posteriors = k2.rnnt_loss(*stored(*given)[:2], 8, return_grad=True)
    return loss, *posteriors


def _unchecked_posteriors(encoder, predictor, weight, bias, targets, *lengths):
    loss, posteriors = k2.rnnt_loss_smoothed(predictor, encoder, targets, 8, return_grad=True)
    return loss, *posteriors


def _gradients(*given):
    total = _loss(*given) + _joint_loss(*given) + _additive_loss(*given) + _additive_loss(*given, check=False)
    return tuple(gradient.detach() for gradient in torch.autograd.grad(total, given[:4]))


# Exported programs, which between them hold every operator that a user's program can.
PROGRAMS = {
    "loss": _loss,
    "loss_unchecked": functools.partial(_loss, check=False),
    "ctc": lambda *given: losses.ctc_loss(given[0], *given[4:], blank=-1, reduction="token_mean"),
    "joint_loss": functools.partial(_joint_loss, dropout=0.2, seed=3),
    "joint_loss_without_dropout": functools.partial(_joint_loss, topology=DURATIONS, fastemit_lambda=0.1),
    "additive_emissions": _additive_loss,
    "additive_emissions_unchecked": functools.partial(_additive_loss, check=False),
    "band_starts": lambda *given: losses.choose_band_starts(*given[:2], *given[4:], blank=-1, band_width=2),
    "occupancy": _occupancy,
    "occupancy_unchecked": functools.partial(_occupancy, check=False),
    "posteriors": _posteriors,
    "posteriors_unchecked": _unchecked_posteriors,
    "gradients": _gradients,
    "paths": lambda *given: _with_gaps(losses.rnnt_align, *stored(*given)),
    "paths_unchecked": lambda *given: _with_gaps(losses.ctc_align, given[0], *given[4:], check=False),
    "joint_paths": functools.partial(_with_gaps, losses.joint_rnnt_align, activation="relu", piece_frames=64),
    "joint_occupancy": functools.partial(losses.joint_rnnt_occupancy, blank=-1, activation="tanh", min_occupancy=0.1),
    "joint_loss_with_adapter": _joint_loss_with_adapter,
}
# A seed's dropout mask may change from one version to the next, so this program has no lasting results.
WITH_DROPOUT = "joint_loss"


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
            for method in ("forward", "reduce", "call") if inspect.isclass(value) else ():
                if callable(getattr(value, method, None)):
                    found[f"{module.__name__}:{name}.{method}"] = _parameters(getattr(value, method))
    return found


def record_signatures(path, modules):
    lines = [f"{json.dumps(name)}: {json.dumps(found)}" for name, found in signatures(modules).items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def assert_signatures_hold(path):
    """They have only gained parameters with defaults."""
    old = json.loads(path.read_text())
    now = signatures({name.partition(":")[0] for name in old})
    for name, parameters in old.items():
        positional = [parameter for parameter in parameters if parameter["kind"].startswith("POSITIONAL")]
        assert now[name][: len(positional)] == positional, name
        assert all(parameter in now[name] for parameter in parameters), name
        assert all("is" in parameter for parameter in now[name] if parameter not in parameters), name


def schemas():
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("cupy_rnnt::")]
    return {name: str(getattr(torch.ops.cupy_rnnt, name.partition("::")[2]).default._schema) for name in sorted(names)}


class _Program(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, encoder, predictor, weight, bias, targets, logit_lengths, target_lengths):
        return self.function(encoder, predictor, weight, bias, targets, logit_lengths, target_lengths)


def names_in(data):
    """The names in a pickle, a file of ``torch.save`` or a Keras file; or our operators in an exported program."""
    if zipfile.is_zipfile(io.BytesIO(data)):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = {Path(name).name: archive.read(name) for name in archive.namelist()}
        if "model.json" in members:
            nodes = json.loads(members["model.json"])["graph_module"]["graph"]["nodes"]
            ours = [node for node in nodes if "cupy_rnnt" in node["target"]]
            return {(node["target"], given["name"]) for node in ours for given in node["inputs"]}
        if "config.json" in members:
            return set(re.findall(r'"([a-z_]+)":', members["config.json"].decode()))
        data = members["data.pkl"]
    texts = [text for _, text, _ in pickletools.genops(data) if isinstance(text, str)]
    return {text for text in texts if re.fullmatch(r"[A-Za-z_][\w. ]*", text, re.ASCII)}


def earlier_names(folder, pattern):
    earlier = [path for version in VERSIONS if version.name < folder.name for path in version.glob(pattern)]
    return set().union(*[names_in(path.read_bytes()) for path in earlier])


def keep_if_new(path):
    """Delete a file that shows nothing new, and return whether it stays."""
    if names_in(path.read_bytes()) <= earlier_names(path.parent, f"*{path.suffix}"):
        path.unlink()
    return path.exists()


def each(pattern):
    """Every version's files that match, as a test's parameters."""
    paths = [path for folder in VERSIONS for path in sorted(folder.glob(pattern))]
    return [pytest.param(path, id=f"{path.parent.name}-{path.stem}") for path in paths]


def folder_to_record():
    """From the command line, once it is certain that the code is the release's."""
    checkout, folder = map(Path, sys.argv[1:])
    assert Path(cupy_rnnt.__file__).parents[1].samefile(checkout), cupy_rnnt.__file__
    folder.mkdir(exist_ok=True)
    return folder


def record(folder):
    drop_ins = [module.name for module in pkgutil.iter_modules(cupy_rnnt.compat.__path__, "cupy_rnnt.compat.")]
    drop_ins = [name for name in drop_ins if "._" not in name and "tensorflow" not in name]
    modules = ["cupy_rnnt", "cupy_rnnt.torch", "cupy_rnnt.toolkits", "cupy_rnnt.compat", *drop_ins]
    record_signatures(folder / "signatures.json", modules)
    (folder / "schemas.json").write_text(json.dumps(schemas(), indent=1) + "\n")

    best = losses.rnnt_align(*stored(*inputs()), blank=-1)
    objects = {name: make() for name, (make, _) in MODULES.items()}
    objects |= {"TDT": DURATIONS, "MultiBlank": cupy_rnnt.MultiBlank([2, 4], 0.1), "Alignment.tensors": best}
    objects["Alignment.arrays"] = cupy_rnnt.Alignment(*[field.numpy() for field in vars(best).values()])
    objects["Word"], known = Word(**WORD), earlier_names(folder, "objects.pickle")
    objects = {name: value for name, value in objects.items() if names_in(pickle.dumps(value)) - known}
    (folder / "objects.pickle").write_bytes(pickle.dumps(objects))
    calls = {name: functools.partial(MODULES[name][1], objects[name]) for name in MODULES if name in objects}

    for name, function in PROGRAMS.items():
        program = torch.export.export(_Program(function), inputs())
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)
        torch.export.save(program, folder / f"{name}.pt2")
        if keep_if_new(folder / f"{name}.pt2") and name != WITH_DROPOUT:
            calls[name] = function
    torch.save({name: outcome(call) for name, call in calls.items()}, folder / "results.pt")


if __name__ == "__main__":
    record(folder_to_record())
