"""Two gloo ranks, under FSDP, DeepSpeed or DistributedDataParallel, give the gradient of one unfused process."""

import os
import socket
import subprocess
import sys

import pytest
import sharded_step
import torch
from fusing import assert_same_tensors
from sharded_step import CASES, READERS, ZERO_CASES, Own, gradients, model_of
from test_trainer import assert_same_training, steady, trained, trainer_for

from support import python_path


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    options = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *options, sharded_step.__file__, folder],
        env={**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "PYTHONPATH": python_path()},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize(("units", "lora", "fuse_first"), CASES)
def test_a_fused_model(ranks, units, lora, fuse_first):
    expected = gradients(model_of(lora), "TDT")
    for results in ranks:
        assert_same_tensors(results[units, lora, fuse_first], expected)


@pytest.mark.parametrize("case", [("FSDP", False), ("FSDP", True), *(("ZeRO", *case) for case in ZERO_CASES)], ids=str)
def test_the_first_fsdp_and_deepspeed(ranks, case):
    *_, lora = case
    for results in ranks:
        assert_same_tensors(results[case], gradients(model_of(lora), "TDT"))


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("sharder", [("both",), ("FSDP",), ("ZeRO", "Init")], ids=str)
def test_logits_that_are_read_under_a_sharder(ranks, sharder, reader):
    for results in ranks:
        assert_same_tensors(results[(*sharder, reader)], gradients(model_of(reader), "TDT"))


def test_trainer_accumulates_over_ranks_too(ranks, tmp_path):
    expected = trained(trainer_for(steady("RNNT"), "RNNT", tmp_path))
    for results in ranks:
        assert_same_training(results["trainer"], expected)


def test_the_module_on_a_sharded_layer(ranks):
    for results in ranks:
        assert_same_tensors(results["own"], gradients(Own(), "RNNT"))
