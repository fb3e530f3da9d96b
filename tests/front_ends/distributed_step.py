"""One data-parallel step, normalised by the tokens of all ranks. ``torchrun`` runs this; it saves the gradients."""

import sys
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

from support.front_ends import all_backends
from support.joint_reference import random_joint
from support.torch_steps import STEPS

# The second shard keeps the padding of the whole batch, but lacks its longest utterance and transcript.
BATCH = random_joint((7, 5, 4, 2), (2, 4, 1, 0))
LOSSES = "plain", "joint"
WRAPPERS = "DDP", "FSDP", "FSDP2"


class Transducer(nn.Module):
    def __init__(self, step):
        super().__init__()
        torch.manual_seed(0)
        self.step = step
        self.encoder, self.predictor, self.output = nn.Linear(6, 8), nn.Linear(6, 8), nn.Linear(8, 11)

    def forward(self, audio, text, *transcripts):
        return self.step(self.encoder(audio), self.predictor(text), self.output.weight, self.output.bias, *transcripts)


def features(device):
    return [torch.tensor(array, device=device) for array in (*BATCH[:2], *BATCH[4:])]


def wrappers_for(backend):
    """Sharding on a GPU needs NCCL, and a GPU for each rank."""
    return () if not backend.is_torch else WRAPPERS if backend.device == "cpu" else WRAPPERS[:1]


def wrapped(wrapper, model, device):
    """The sharding wrappers free the gathered weights after each pass, by resizing their storage."""
    if wrapper == "DDP":
        return DistributedDataParallel(model)
    if wrapper == "FSDP":
        return FullyShardedDataParallel(model, device_id=torch.device(device), use_orig_params=True)
    return fully_shard(model, mesh=init_device_mesh(device, (2,)), reshard_after_forward=True)


def whole_gradients(wrapper, model):
    if wrapper == "FSDP":
        with FullyShardedDataParallel.summon_full_params(model, with_grads=True):
            return [parameter.grad.clone() for parameter in model.parameters()]
    return [p.grad.full_tensor() if wrapper == "FSDP2" else p.grad for p in model.parameters()]


def gradients(backend, name, wrapper):
    shard = [tensor.chunk(2)[distributed.get_rank()] for tensor in features(backend.device)]
    tokens = shard[-1].sum().cpu()
    distributed.all_reduce(tokens)
    model = wrapped(wrapper, Transducer(STEPS[name]).to(backend.device), backend.device)
    with backend.active():
        for _ in range(2):  # The second step fails if the first left a parameter without its gradient.
            model.zero_grad()
            (model(*shard).sum() * distributed.get_world_size() / tokens.item()).backward()
    return [grad.cpu() for grad in whole_gradients(wrapper, model)]


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    results = {
        (backend.name, name, wrapper): gradients(backend, name, wrapper)
        for backend in all_backends()
        for name in LOSSES
        for wrapper in wrappers_for(backend)
    }
    torch.save(results, Path(sys.argv[1]) / f"{distributed.get_rank()}.pt")
    distributed.barrier()
    distributed.destroy_process_group()
