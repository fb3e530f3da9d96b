"""The SpeechBrain drop-in beside SpeechBrain's own kernels, which Numba's simulator runs on the CPU."""

import os
import subprocess
import sys

from support import python_path

PROGRAM = """
import importlib
import re
import types

import pytest
import torch
from hyperpyyaml import load_hyperpyyaml

from cupy_rnnt import compat
from cupy_rnnt.torch import JointRNNTLoss
from support import ROOT

# An import statement would give SpeechBrain's lazy proxies.
kernels = importlib.import_module("speechbrain.integrations.numba.transducer_loss")
losses = importlib.import_module("speechbrain.nnet.losses")


class OnArrays:  # The simulator takes NumPy arrays, which share the tensors' memory.
    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return lambda *given: self.kernel[grid](*(x.numpy() if torch.is_tensor(x) else x for x in given))


for name in ("cu_kernel_forward", "cu_kernel_backward", "cu_kernel_compute_grad"):
    setattr(kernels, name, OnArrays(getattr(kernels, name)))


def results():
    torch.manual_seed(0)
    logits, targets = torch.randn(3, 5, 4, 6, requires_grad=True), torch.randint(1, 6, (3, 3))
    lengths = torch.tensor([1.0, 0.62, 0.77]), torch.tensor([0.66, 1.0, 0.34])
    for reduction in ("mean", "sum", "none"):
        recipe = f"cost: !name:speechbrain.nnet.losses.transducer_loss {{blank_index: 0, reduction: '{reduction}'}}"
        loss = load_hyperpyyaml(recipe)["cost"](logits, targets, *lengths)
        yield loss.detach(), torch.autograd.grad(loss, logits, torch.rand(loss.shape))


from speechbrain.nnet.linear import Linear
from speechbrain.nnet.transducer.transducer_joint import Transducer_joint

torch.manual_seed(0)
x, h = (torch.randn(2, length, 8, requires_grad=True) for length in (5, 4))
tokens, wav_lens, token_lens = torch.randint(1, 6, (2, 3)), torch.tensor([1.0, 0.6]), torch.tensor([0.66, 1.0])
output = Linear(6, input_size=8, bias=False)
self = types.SimpleNamespace(modules=types.SimpleNamespace(transducer_lin=output))
page = (ROOT / "docs" / "toolkits.md").read_text(encoding="utf-8")
exec(re.search("## SpeechBrain.*?```py(.*?)```", page, re.DOTALL)[1])
logits = output(Transducer_joint(nonlinearity=torch.nn.GELU)(x[:, :, None], h[:, None]))
own = losses.transducer_loss(logits, tokens, wav_lens, token_lens, 0)
torch.testing.assert_close(*(torch.autograd.grad(each, [x, h, output.w.weight]) for each in (loss, own)))

theirs, ctc = list(results()), losses.ctc_loss
compat.install("speechbrain")
del kernels.Transducer
torch.testing.assert_close(list(results()), theirs)
assert losses.ctc_loss is ctc

losses.transducer_loss = lambda use_torchaudio=True: None  # As before SpeechBrain 1.1.
with pytest.raises(RuntimeError, match="another scale"):
    compat.install("speechbrain")
"""


def test_the_drop_in_and_the_docs_lines_agree_with_a_recipe(tmp_path):
    environment = {**os.environ, "NUMBA_ENABLE_CUDASIM": "1", "PYTHONPATH": python_path()}
    command = [sys.executable, "-c", PROGRAM]
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
