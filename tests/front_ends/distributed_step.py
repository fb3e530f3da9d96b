"""One data-parallel step, normalised by the tokens of all ranks. ``torchrun`` runs this; it saves the gradients."""

import sys
from pathlib import Path

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from support.front_ends import all_backends
from support.joint_reference import random_joint
from support.torch_steps import STEPS

# The second shard keeps the padding of the whole batch, but lacks its longest utterance and transcript.
BATCH = random_joint((7, 5, 4, 2), (2, 4, 1, 0))
LOSSES = "plain", "joint"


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


def gradients(backend, name):
    shard = [tensor.chunk(2)[distributed.get_rank()] for tensor in features(backend.device)]
    tokens = shard[-1].sum().cpu()
    distributed.all_reduce(tokens)
    model = DistributedDataParallel(Transducer(STEPS[name]).to(backend.device))
    with backend.active():
        for _ in range(2):  # The second step fails if the first left a parameter without its gradient.
            model.zero_grad()
            (model(*shard).sum() * distributed.get_world_size() / tokens.item()).backward()
    return [parameter.grad.cpu() for parameter in model.parameters()]


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    results = {(b.name, name): gradients(b, name) for b in all_backends() if b.is_torch for name in LOSSES}
    torch.save(results, Path(sys.argv[1]) / f"{distributed.get_rank()}.pt")
    distributed.barrier()
    distributed.destroy_process_group()
