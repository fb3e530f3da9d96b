"""``install`` changes a whole process, so each case has its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from cupy_rnnt import compat
from support import python_path


def run(program, *folders):
    environment = {**os.environ, "PYTHONPATH": python_path(*folders)}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr


def test_unmodified_imports_get_the_drop_ins():
    run("""
import sys, pytest
from cupy_rnnt.compat import install
assert "torch" not in sys.modules

names = "fast_rnnt k2 optimized_transducer warp_rnnt warpctc_pytorch warprnnt_numba warprnnt_pytorch".split()
for _ in range(2):
    install(*names)
    assert [__import__(name).__name__ for name in names] == [f"cupy_rnnt.compat.{name}" for name in names]
from warprnnt_numba.rnnt_loss.rnnt_pytorch import rnnt_loss
from warprnnt_pytorch import RNNTLoss
assert rnnt_loss.__module__ == "cupy_rnnt.compat.warprnnt_numba"

import importlib.util
sys.modules["torchaudio"] = None  # As if it were not installed.
install("torchaudio")
for path, public in {
    "fast_rnnt.mutual_information": "mutual_information_recursion",
    "fast_rnnt.rnnt_loss": "rnnt_loss_pruned",
    "k2.mutual_information": "mutual_information_recursion",
    "k2.rnnt_loss": "rnnt_loss_pruned",
    "optimized_transducer.transducer_loss": "TransducerLoss",
    "torchaudio.functional.functional": "rnnt_loss",
    "torchaudio.transforms": "RNNTLoss",
    "warp_rnnt": "rnnt_loss",
    "warpctc_pytorch": "CTCLoss",
    "warprnnt_numba.rnnt_loss": "RNNTLossNumba",
    "warprnnt_numba.rnnt_loss.rnnt_pytorch": "rnnt_loss",
    "warprnnt_pytorch": "RNNTLoss",
}.items():
    package, _, module = path.rpartition(".")
    forms = [f"from {path} import {public} as found", f"from {path} import *; found = {public}"]
    forms += [f"found = importlib.import_module('{path}').{public}; assert importlib.util.find_spec('{path}')"]
    if path not in ("fast_rnnt.rnnt_loss", "k2.rnnt_loss", "optimized_transducer.transducer_loss"):
        # In the real libraries too, a function hides each of those three modules from these forms.
        forms += [f"import {path}; found = {path}.{public}", f"import {path} as x; found = x.{public}"]
        forms += [f"from {package} import {module} as x; found = x.{public}"] * bool(package)
    for form in forms:
        exec(form, scope := {"importlib": importlib})
        assert scope["found"] is getattr(sys.modules["cupy_rnnt.compat." + path.split(".")[0]], public), form

import k2, torch
assert RNNTLoss(fastemit_lambda=0.0)(torch.zeros(1, 1, 2, 2), [[1]], [1], [1]) == torch.tensor(4.0).log()
with pytest.raises(AttributeError, match="k2.RaggedTensor needs the real k2"):
    k2.RaggedTensor
with pytest.raises(ModuleNotFoundError, match="speechbrain"):
    install("speechbrain")
""")


def test_real_libraries_lose_only_their_losses(tmp_path):
    """torchaudio and warprnnt_numba are the real ones. k2 has no wheel for this PyTorch, so two lines play it."""
    (tmp_path / "k2.py").write_text("class RaggedTensor: ...\ndef rnnt_loss_pruned(): ...\n")
    program = """
import k2, torchaudio, warprnnt_numba
from cupy_rnnt.compat import install, k2 as our_k2, torchaudio as ours, warprnnt_numba as our_numba
assert our_k2.RaggedTensor is k2.RaggedTensor and not hasattr(our_k2, "absent")

resample = torchaudio.functional.resample
install("k2", "torchaudio", "warprnnt_numba")
from k2 import RaggedTensor, rnnt_loss_pruned, rnnt_loss_smoothed
from torchaudio.functional import rnnt_loss
assert (rnnt_loss_pruned, rnnt_loss_smoothed) == (our_k2.rnnt_loss_pruned, our_k2.rnnt_loss_smoothed)
assert RaggedTensor.__module__ == "k2"
assert (rnnt_loss, torchaudio.transforms.RNNTLoss) == (ours.rnnt_loss, ours.RNNTLoss)
from torchaudio.functional.functional import rnnt_loss as defined
assert defined is ours.rnnt_loss and torchaudio.functional.functional.resample is resample
assert torchaudio.functional.resample is resample and torchaudio.models.RNNT
assert warprnnt_numba.RNNTLossNumba is our_numba.RNNTLossNumba
"""
    run(program, tmp_path)


def test_a_broken_library_is_not_hidden(tmp_path):
    (tmp_path / "k2.py").write_text("import _k2\n")
    run(
        "import pytest; from cupy_rnnt.compat import install\n"
        "with pytest.raises(ModuleNotFoundError, match='_k2'): install('k2')",
        tmp_path,
    )


def test_every_drop_in_can_be_named_and_a_mistake_changes_nothing():
    with pytest.raises(ValueError, match="got 'warprnnt'") as caught:
        compat.install("warp_rnnt", "warprnnt")
    assert "warp_rnnt" not in sys.modules
    assert all(repr(path.stem) in str(caught.value) for path in Path(compat.__file__).parent.glob("[a-z]*.py"))
    with pytest.raises(TypeError, match="needs the name of a library"):
        compat.install()


def test_k2_says_which_names_need_the_real_one():
    from cupy_rnnt.compat import k2

    with pytest.raises(AttributeError, match=r"k2\.RaggedTensor needs the real k2"):
        _ = k2.RaggedTensor
