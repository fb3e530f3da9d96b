"""The device that the toolkits' tests put their models and batches on.

scripts/check_gpu.sh runs the tests that are marked ``on_device`` on a GPU. So those must work on any device, and their
files may import, at the top, only the libraries that scripts/gpu_tests.py lists.
"""

import os

import torch

DEVICE = torch.device(os.environ.get("CUPY_RNNT_TEST_DEVICE", "cpu"))
