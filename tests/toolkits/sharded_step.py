"""Two steps of a model that FSDP2 shards. ``torchrun`` runs this; it saves the whole gradients."""

import sys
from pathlib import Path

import torch
from fusing import LatticeWatch
from parakeets import BLANK, batch, parakeet, with_lora
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from cupy_rnnt.toolkits import fuse
from cupy_rnnt.torch import JointRNNTLoss

# The modules that are sharded on their own, besides the whole model.
UNITS = {"root": [], "head": ["joint.head"], "joint": ["joint"], "both": ["joint.head", "joint"]}
CASES = [(name, lora, first) for name in [*UNITS, "ddp"] for lora in (False, True) for first in (False, True)]


def model_of(lora):
    """In eval mode, so that neither dropout nor batch norm sees how the batch is split."""
    return (with_lora(parakeet("TDT")) if lora else parakeet("TDT")).eval()


class Own(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.predictor = torch.nn.Linear(16, 8), torch.nn.Embedding(BLANK + 1, 8)
        self.output = torch.nn.Linear(8, BLANK + 1)
        self.loss = JointRNNTLoss(blank=BLANK, activation="tanh")

    def forward(self, input_features, attention_mask, decoder_input_ids, labels):
        sides = self.encoder(input_features), self.predictor(decoder_input_ids)
        return self.loss(*sides, self.output, labels, attention_mask.sum(1), (labels != BLANK).sum(1))


def gradients(model, kind, rows=slice(None)):
    """Those of the second step, which fails if the first left anything half done."""
    inputs = {name: tensor[rows] for name, tensor in batch(kind).items()}
    for _ in range(2):
        model.zero_grad()
        result = model(**inputs)
        getattr(result, "loss", result).backward()
    found = {name.removeprefix("module."): p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {name: grad.full_tensor() if hasattr(grad, "full_tensor") else grad for name, grad in found.items()}


def distribute(model, name, mesh):
    if name == "ddp":
        return DistributedDataParallel(model, find_unused_parameters=True)
    for unit in UNITS[name]:
        fully_shard(model.get_submodule(unit), mesh=mesh)
    return fully_shard(model, mesh=mesh)


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    mesh, rows = init_device_mesh("cpu", (2,)), slice(distributed.get_rank(), None, 2)
    results = {}
    for name, lora, first in CASES:
        model = model_of(lora)
        model = distribute(fuse(model), name, mesh) if first else fuse(distribute(model, name, mesh))
        with LatticeWatch() as watch:
            results[name, lora, first] = gradients(model, "TDT", rows)
        assert not watch.seen, (name, lora, first)
    model = Own()
    fully_shard(model.output, mesh=mesh)
    results["own"] = gradients(fully_shard(model, mesh=mesh), "RNNT", rows)
    torch.save(results, Path(sys.argv[1]) / f"{distributed.get_rank()}.pt")
    distributed.barrier()
    distributed.destroy_process_group()
