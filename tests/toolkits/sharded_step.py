"""Steps of a model that FSDP or DeepSpeed shards, and of ``Trainer``. ``torchrun`` runs this."""

import sys
import warnings
from dataclasses import replace
from pathlib import Path

import torch
from fusing import LatticeWatch
from parakeets import BLANK, batch, parakeet, with_lora
from test_trainer import steady, trained, trainer_for
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import CustomPolicy
from torch.nn.parallel import DistributedDataParallel

from cupy_rnnt.toolkits import fuse
from cupy_rnnt.torch import JointRNNTLoss

# The modules that are sharded on their own, besides the whole model.
UNITS = {"root": [], "head": ["joint.head"], "joint": ["joint"], "both": ["joint.head", "joint"]}
ADAPTERS = ["joint.head.lora_A.default", "joint.head.lora_B.default"]
CASES = [(name, lora, first) for name in [*UNITS, "ddp"] for lora in (False, True) for first in (False, True)]
CASES.append(("adapters", True, True))
# zero.Init replaces linear for good, so it is last.
ZERO_CASES = [(2, False), (3, False), (3, True), ("Init", True)]
READERS = ["a curve", "a penalty"]  # What makes the values of the logits: the layer itself, or a second loss.


def model_of(lora):
    """In eval mode, so that neither dropout nor batch norm sees how the batch is split. ``lora`` may name a reader."""
    model, kept = (with_lora(parakeet("TDT")) if lora else parakeet("TDT")).eval(), []
    if lora == "a curve":
        model.joint.head.register_forward_hook(lambda *given: given[-1].mul_(2).tanh())
    if lora == "a penalty":
        model.joint.head.register_forward_hook(lambda *given: kept.append(given[-1]))
        model.register_forward_hook(lambda *given: replace(given[-1], loss=given[-1].loss + kept.pop().square().mean()))
    return model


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
    for unit in {**UNITS, "adapters": [*ADAPTERS, "joint.head"]}[name]:
        fully_shard(model.get_submodule(unit), mesh=mesh)
    return fully_shard(model, mesh=mesh)


def under_first_fsdp(model, rows):
    """With a unit for each part of the head, as peft asks."""
    head = list(model.joint.head.modules())
    trainable = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    policy = CustomPolicy(lambda module: type(module) is torch.nn.Linear and any(module is part for part in head))
    model = FullyShardedDataParallel(
        model, auto_wrap_policy=policy, use_orig_params=True, device_id=torch.device("cpu")
    )
    model(**{name: tensor[rows] for name, tensor in batch("TDT").items()}).loss.backward()
    with FullyShardedDataParallel.summon_full_params(model, with_grads=True):
        return {name: p.grad.clone() for name, p in model.named_parameters() if name in trainable}


def under_deepspeed(stage, lora, rows):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled, and only makes gloo faster.
    zero = {"stage": 3 if stage == "Init" else stage, "stage3_param_persistence_threshold": 0}
    zero |= dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"], 10_000)
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero, "zero_allow_untested_optimizer": True}
    if stage == "Init":
        with deepspeed.zero.Init(config_dict_or_path=config):
            pass
        assert torch.nn.functional.linear.__module__.startswith("deepspeed")
    model = fuse(model_of(lora))
    optimizer = torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], 0.0)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config={**config, "gradient_clipping": 0.0})
    for _ in range(2):
        engine.backward(engine(**{name: tensor[rows] for name, tensor in batch("TDT").items()}).loss)
        trainable = ((name, p) for name, p in model.named_parameters() if p.requires_grad)
        found = {name: deepspeed.utils.safe_get_full_grad(p).clone() for name, p in trainable}
        engine.step()
    with torch.no_grad():
        torch.testing.assert_close(engine(**batch("TDT")).loss, fuse(model_of(lora))(**batch("TDT")).loss)
    return found


if __name__ == "__main__":
    warnings.filterwarnings("error", ".*cannot be fused")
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
    results["trainer"] = trained(trainer_for(fuse(steady("RNNT")), "RNNT", sys.argv[1], size=1, accumulated=2))
    with LatticeWatch() as watch:
        for lora in (False, True):
            results["FSDP", lora] = under_first_fsdp(fuse(model_of(lora)), rows)
    assert not watch.seen
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*cannot be fused.*mul_")
        for reader in READERS:
            results["both", reader] = gradients(distribute(fuse(model_of(reader)), "both", mesh), "TDT", rows)
            results["FSDP", reader] = under_first_fsdp(fuse(model_of(reader)), rows)
        for stage, lora in [*ZERO_CASES, *(("Init", reader) for reader in READERS)]:
            with LatticeWatch() as watch:
                results["ZeRO", stage, lora] = under_deepspeed(stage, lora, rows)
            assert watch.seen == (lora in READERS), (stage, lora)
    torch.save(results, Path(sys.argv[1]) / f"{distributed.get_rank()}.pt")
    distributed.barrier()
    distributed.destroy_process_group()
