import os

import pytest
import torch

from cupy_rnnt.torch import _devices
from support.device import DEVICE

os.environ["HF_HUB_OFFLINE"] = "1"  # Every model here is built on the spot.
if DEVICE.type == "cuda":
    torch.backends.cudnn.allow_tf32 = False  # The tolerances are float32's.


def pytest_configure(config):
    config.addinivalue_line("markers", "on_device: it runs on support.device.DEVICE, so check_gpu.sh runs it on a GPU")


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.filterwarnings("error:.*cannot be fused"), append=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A test that is marked ``on_device`` fails unless this library computed there, and nowhere else."""
    if not item.get_closest_marker("on_device"):
        return (yield)
    used, backend_for = set(), _devices.backend_for
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_devices, "backend_for", lambda tensor: used.add(tensor.device.type) or backend_for(tensor))
        result = yield
    assert used == {DEVICE.type}, f"cupy_rnnt should have computed on {DEVICE} alone, but used {sorted(used)}"
    return result
