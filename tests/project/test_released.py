"""What users stored with a release still opens and runs, and what they wrote against it still means the same."""

import functools
import json
import pickle
import re
import zipfile

import pytest
import torch

import cupy_rnnt
from cupy_rnnt.toolkits import Word
from support import released
from support.front_ends import all_backends

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")
each_version = pytest.mark.parametrize("folder", released.VERSIONS, ids=lambda folder: folder.name)


def objects_in(folder):
    return pickle.loads((folder / "objects.pickle").read_bytes())


def results_in(folder):
    return torch.load(folder / "results.pt")


def contents(path):
    if not zipfile.is_zipfile(path):
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        return b"".join(archive.read(name) for name in archive.namelist())


def assert_as_released(folder, name, function):
    torch.testing.assert_close(released.outcome(function), results_in(folder)[name], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("version", "name"),
    [(folder.name, name) for folder in released.VERSIONS for name in results_in(folder) if name in released.MODULES],
)
def test_a_pickled_module_gives_the_same_loss_and_gradients(version, name):
    folder = released.VERSIONS[0].with_name(version)
    module, (make, call) = objects_in(folder)[name], released.MODULES[name]
    assert type(module) is type(make())
    assert repr(module) == repr(make())
    assert_as_released(folder, name, functools.partial(call, module))


def test_a_pickled_word_and_alignments_with_label_scores():
    objects = objects_in(released.VERSIONS[2])
    assert type(objects["Word"]) is Word
    assert {name: getattr(objects["Word"], name) for name in released.WORD} == released.WORD
    today = cupy_rnnt.torch.rnnt_align(*released.stored(*released.inputs()), blank=-1)
    for best in (objects["Alignment.arrays"], objects["Alignment.tensors"]):
        assert type(best) is cupy_rnnt.Alignment
        torch.testing.assert_close({name: torch.as_tensor(field) for name, field in vars(best).items()}, vars(today))


@pytest.mark.parametrize("folder", released.VERSIONS[:2], ids=lambda folder: folder.name)
def test_pickled_topologies_and_alignments(folder):
    objects, results = objects_in(folder), results_in(folder)
    assert objects["TDT"] == cupy_rnnt.TDT([0, 1, 2], sigma=0.05)
    assert objects["MultiBlank"] == cupy_rnnt.MultiBlank([2, 4], sigma=0.1)
    expected = [*results["align"], None] if folder.name == "1" else results["alignment"]  # The first had no durations.
    for best in (objects["Alignment.arrays"], objects["Alignment.tensors"]):
        assert type(best) is cupy_rnnt.Alignment
        fields = [
            field if field is None else torch.as_tensor(field) for field in (best.frames, best.scores, best.durations)
        ]
        torch.testing.assert_close(fields, expected, rtol=0, atol=0)


@pytest.mark.parametrize("path", released.each("scripted.pt"))
def test_a_saved_script(path):
    script = torch.jit.load(path)
    assert_as_released(path.parent, "torchaudio.RNNTLoss", lambda *given: script(*released.stored(*given)))


@pytest.mark.parametrize("path", released.each("traced.pt"))
def test_a_saved_trace(path):
    assert_as_released(path.parent, "joint_loss_without_dropout", torch.jit.load(path))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("path", released.each("*.pt2"))
def test_an_exported_program(path, compiled):
    torch.compiler.reset()  # Or all but the first few would pass the limit on recompiling, and run eagerly.
    program = torch.compile(torch.export.load(path).module(), backend="aot_eager", disable=not compiled)
    if path.stem == released.WITH_DROPOUT:
        today = released.PROGRAMS[path.stem]
        torch.testing.assert_close(released.outcome(program), released.outcome(today), rtol=1e-5, atol=1e-6)
        for other in ({"dropout": 0.0}, {"seed": 4}):
            assert abs(program(*released.inputs()) - today(*released.inputs(), **other)) > 1e-3, other
    else:
        assert_as_released(path.parent, path.stem, program)


@functools.cache
def stored_operators():
    programs = b"".join(contents(path) for folder in released.VERSIONS for path in folder.glob("*.pt2"))
    return {f"cupy_rnnt::{name.decode()}" for name in re.findall(rb"torch\.ops\.cupy_rnnt\.(\w+)\.default", programs)}


@each_version
def test_the_stored_operators_have_only_gained_last_arguments_with_defaults(folder):
    """TorchScript holds the arguments' order, and an exported program their names."""
    old, now = json.loads((folder / "schemas.json").read_text()), released.schemas()
    assert old.keys() - stored_operators() <= {"cupy_rnnt::align_unchecked"}  # No function ever called it.
    for name in old.keys() & stored_operators():
        arguments, results = old[name].split(") -> ")
        assert now[name].startswith((f"{arguments})", f"{arguments},")) and now[name].endswith(f") -> {results}"), name
        added = torch._C.parse_schema(now[name]).arguments[len(torch._C.parse_schema(old[name]).arguments) :]
        assert all(argument.has_default_value() for argument in added), name


@pytest.mark.parametrize("path", released.each("signatures.json"))
def test_the_public_signatures_have_only_gained_parameters_with_defaults(path):
    released.assert_signatures_hold(path)


@each_version
def test_the_stored_files_hold_no_path(folder):
    for path in folder.iterdir():
        assert not re.search(rb"\.py\b|site-packages|/tmp/|/home/", contents(path)), path.name


def test_a_misspelt_backend_is_an_error(monkeypatch):
    monkeypatch.setenv("CUPY_RNNT_TEST_BACKENDS", "numpy, emulater")
    with pytest.raises(ValueError, match=r"emulater.*numpy"):
        all_backends()
