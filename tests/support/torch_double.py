"""PyTorch's CUDA side on CPU tensors. Its own Python code runs, over stand-ins for the C++ that needs a driver."""

import contextlib
from unittest import mock

import torch


@contextlib.contextmanager
def autocast(dtype=None):
    """``torch.autocast("cuda", dtype)``, which would turn itself off without a GPU, acting on CPU tensors too."""
    with (
        mock.patch.object(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False),
        mock.patch.object(torch.cuda, "is_bf16_supported", lambda: True),
    ):
        on_cuda = torch.autocast("cuda", dtype)
    with on_cuda:
        dtype = torch.get_autocast_dtype("cuda")
        # Unlike CUDA's, the CPU's autocast takes half types only.
        with torch.autocast("cpu", dtype) if dtype.itemsize == 2 else torch.autocast("cpu", enabled=False):
            yield
