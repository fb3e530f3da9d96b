"""What users stored with a release still opens and runs, and what they wrote against it still means the same."""

import functools
import json
import pickle
import zipfile

import pytest
import torch

import cupy_rnnt
from support import ROOT, released
from support.front_ends import all_backends

FOLDER = ROOT / "tests" / "released" / "1"

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


@pytest.fixture
def objects():
    return pickle.loads((FOLDER / "objects.pickle").read_bytes())


def results_of(name):
    return torch.load(FOLDER / "results.pt")[name]


def assert_as_released(name, function):
    torch.testing.assert_close(released.outcome(function), results_of(name), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", released.MODULES)
def test_a_pickled_module_gives_the_same_loss_and_gradients(objects, name):
    make, call = released.MODULES[name]
    assert type(objects[name]) is type(make())
    assert repr(objects[name]) == repr(make())
    assert_as_released(name, functools.partial(call, objects[name]))


def test_pickled_topologies_and_alignments(objects):
    assert objects["TDT"] == cupy_rnnt.TDT([0, 1, 2], sigma=0.05)
    assert objects["MultiBlank"] == cupy_rnnt.MultiBlank([2, 4], sigma=0.1)
    for best in (objects["Alignment.arrays"], objects["Alignment.tensors"]):
        assert type(best) is cupy_rnnt.Alignment
        assert [best.frames.tolist(), best.scores.tolist()] == [result.tolist() for result in results_of("align")]


def test_a_saved_script():
    script = torch.jit.load(FOLDER / "scripted.pt")
    assert_as_released("torchaudio.RNNTLoss", lambda *given: script(*released.stored(*given)))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", released.PROGRAMS)
def test_an_exported_program(name, compiled):
    program = torch.export.load(FOLDER / f"{name}.pt2")
    assert f"cupy_rnnt.{name}.default" in str(program.graph)
    assert_as_released(name, torch.compile(program.module(), backend="aot_eager", disable=not compiled))


def test_the_operators_have_only_gained_last_arguments_with_defaults():
    now = released.schemas()
    for name, text in json.loads((FOLDER / "schemas.json").read_text()).items():
        arguments, results = text.split(") -> ")
        assert now[name].startswith(arguments) and now[name].endswith(f") -> {results}"), name
        added = torch._C.parse_schema(now[name]).arguments[len(torch._C.parse_schema(text).arguments) :]
        assert all(argument.has_default_value() for argument in added), name


def test_the_public_signatures_have_only_gained_parameters_with_defaults():
    old = json.loads((FOLDER / "signatures.json").read_text())
    now = released.signatures({name.partition(":")[0] for name in old})
    for name, parameters in old.items():
        positional = [parameter for parameter in parameters if parameter["kind"] != "KEYWORD_ONLY"]
        assert now[name][: len(positional)] == positional, name
        assert all(parameter in now[name] for parameter in parameters), name
        assert all("is" in parameter for parameter in now[name] if parameter not in parameters), name


def test_the_stored_files_hold_no_path():
    for path in FOLDER.iterdir():
        contents = [path.read_bytes()]
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                contents = [archive.read(name) for name in archive.namelist()]
        assert not any(b".py" in data or b"site-packages" in data for data in contents), path.name


def test_a_misspelt_backend_is_an_error(monkeypatch):
    monkeypatch.setenv("CUPY_RNNT_TEST_BACKENDS", "numpy, emulater")
    with pytest.raises(ValueError, match=r"emulater.*numpy"):
        all_backends()
