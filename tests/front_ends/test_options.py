"""Every front end's keywords against the table of options. They are read from the source, so no framework is needed."""

import ast
import inspect
from pathlib import Path

import pytest

import cupy_rnnt
import cupy_rnnt.torch
from cupy_rnnt._core.options import CHECKS, Options

PACKAGE = Path(cupy_rnnt.__file__).parent
FILES = ("_arrays/functions.py", "_arrays/joiners.py", "*/_functional.py", "*/_modules.py", "*/_layers.py")
CLASSES = {"RNNTLoss": "rnnt_loss", "JointRNNTLoss": "joint_rnnt_loss"}
ARRAYS = {"band_starts", "gaps", "seed", "grad_output", "out"}  # Keywords that are inputs, and not options.


def signatures():
    """Yield the folder, name and keywords' defaults of each public function and constructor that takes a blank."""
    for path in (path for pattern in FILES for path in sorted(PACKAGE.glob(pattern))):
        for top in ast.parse(path.read_text(encoding="utf-8")).body:
            for node in ast.walk(top):
                if isinstance(node, ast.FunctionDef) and "blank" in (names := [a.arg for a in node.args.kwonlyargs]):
                    defaults = [default and ast.unparse(default) for default in node.args.kw_defaults]
                    yield path.parent.name, top.name, dict(zip(names, defaults, strict=True))


SIGNATURES = {(folder, name): keywords for folder, name, keywords in signatures()}


@pytest.mark.parametrize("place", SIGNATURES, ids=".".join)
def test_keywords_and_defaults_are_those_of_the_table(place):
    keywords = SIGNATURES[place]
    assert keywords["blank"] is None
    for name in keywords.keys() - ARRAYS:
        assert name in CHECKS
        if keywords[name] is not None:
            assert CHECKS[name](name, ast.literal_eval(keywords[name])) == Options._field_defaults[name], name
    left_out = {"band_starts", "seed"} if place[1] in CLASSES else {"grad_output", "out"}
    model = SIGNATURES["_arrays", CLASSES.get(place[1], place[1].removesuffix("_and_grad"))]
    assert {name: default for name, default in keywords.items() if name not in left_out} == {
        name: default for name, default in model.items() if name not in left_out
    }


def test_every_public_option_is_offered_by_each_front_end():
    """TensorFlow's has no aligner."""
    for folder in {"_arrays", "torch", *(folder for folder, _ in SIGNATURES)}:
        offered = {name for place in SIGNATURES if place[0] == folder for name in SIGNATURES[place]}
        assert set(CHECKS) - offered == ({"gap_penalty", "piece_frames"} if folder == "tensorflow" else set())


@pytest.mark.parametrize(
    "function",
    [
        getattr(module, name)
        for folder, module in (("_arrays", cupy_rnnt), ("torch", cupy_rnnt.torch))
        for name in module.__all__
        if (folder, name) in SIGNATURES
    ],
    ids=lambda function: f"{function.__module__}.{function.__name__}",
)
def test_every_keyword_reaches_its_check(function):
    parameters = inspect.signature(function).parameters
    valid = {"blank": 0, "reduction": "sum", "activation": "tanh", "band_width": 2}
    required = {name: valid.get(name) for name, p in parameters.items() if p.default is p.empty}
    for name in parameters.keys() & CHECKS.keys():
        with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
            function(**required | {name: object()})
