import os

import pytest
import torch

from support.front_ends import NotOffered, all_backends

# NVIDIA's containers turn TF32 on, but the tolerances here are float32's. test_gpu.py has the cases with it on.
for name in ("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "NVIDIA_TF32_OVERRIDE", "CUPY_TF32"):
    os.environ.pop(name, None)
torch.set_float32_matmul_precision("highest")

BACKENDS = all_backends()
collect_ignore = [] if "tensorflow" in map(repr, BACKENDS) else ["front_ends_tf"]

# PyTorch 2.16 has removed TorchScript. These tests, by the start of their names, are skipped there.
NEED_TORCHSCRIPT = (
    "test_a_saved_script[",
    "test_a_saved_trace[",
    "test_a_script_optimised_without_gradients_still_gives_them",
    "test_a_script_refuses_an_unknown_reduction",
    "test_a_trace_made_without_gradients_still_gives_them",
    "test_any_other_layer_gets_stored_logits_and_one_warning[script-",
    "test_any_other_layer_gets_stored_logits_and_one_warning[scripted function-",
    "test_scripted_torchaudio",
)


def pytest_itemcollected(item):
    if not hasattr(torch.jit, "script") and item.name.startswith(NEED_TORCHSCRIPT):
        item.add_marker(pytest.mark.removed_from_torch)
        item.add_marker(pytest.mark.skip(reason=f"PyTorch {torch.__version__} has no TorchScript"))


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """A test ends where it asks its front end for a function that is not offered. That is no skip, and no pass."""
    try:
        return (yield)
    except NotOffered as absent:
        pyfuncitem.user_properties.append(("not offered", str(absent)))
        return True


def pytest_report_teststatus(report):
    if report.when == "call" and "not offered" in dict(report.user_properties):
        return "not offered", "-", "NOT OFFERED"


def _fixture(keep):
    @pytest.fixture(params=[backend for backend in BACKENDS if keep(backend)], ids=repr)
    def chosen(request):
        return request.param

    return chosen


backend = _fixture(lambda backend: True)
array_backend = _fixture(lambda backend: backend.is_array)
torch_backend = _fixture(lambda backend: backend.is_torch)
cuda_backend = _fixture(lambda backend: backend.is_cuda and backend.is_array)
