"""Two processes under ``torchrun`` give the gradient of one, whether they copy or shard the weights."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import distributed_step
import pytest
import torch
from distributed_step import BATCH, LOSSES, Transducer, features, wrappers_for

from support import python_path
from support.joint_reference import joiner_logits
from support.reference import by_recursion
from support.torch_steps import assert_near


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder, script = tmp_path_factory.mktemp("ranks"), Path(distributed_step.__file__)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    options = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *options, script, folder],
        env={**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "PYTHONPATH": python_path()},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("name", LOSSES)
def test_both_ranks_get_the_gradient_of_the_whole_batch(ranks, torch_backend, name):
    model = Transducer(lambda *inputs: by_recursion(joiner_logits(*inputs[:4], "tanh"), *inputs[4:], blank=-1))
    (model(*features("cpu")).sum() / BATCH.target_lengths.sum()).backward()
    for wrapper in wrappers_for(torch_backend):
        first, second = (results[torch_backend.name, name, wrapper] for results in ranks)
        assert_near(first, [parameter.grad for parameter in model.parameters()], 2e-5)
        assert_near(first, second, 0)
        assert_near(first, ranks[0][torch_backend.name, name, "DDP"])
