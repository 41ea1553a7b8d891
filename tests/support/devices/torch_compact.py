"""Compact state under FSDP2, on three gloo processes, beside one device."""

import datetime
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import optiframe
from optiframe import checkpoint
from optiframe_torch import sharding
from optiframe_torch.step import kernels
from support import falling_back
from support.devices.torch_ranks import load_sharded, save_sharded

SHAPES = {"uneven": (17, 256), "short": (2, 4096), "columns": (9, 768), "bias": (5,)}
CASES = {
    f"{name}-{state}": {"name": name, "lr": 0.01, "clip_norm": 1.0, "precision": {"state": state}}
    for name, state in [
        ("adamw", "8bit"),
        ("adamw", "bfloat16"),
        ("lamb", "8bit"),
        ("muon", "8bit"),
    ]
}


def draw(shape, seed):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def build(spec, mesh=None, shapes=SHAPES):
    model = nn.Module()
    for name, shape in shapes.items():
        model.register_parameter(name, nn.Parameter(draw(shape, 0)))
    if mesh:
        fully_shard(
            model, mesh=mesh, shard_placement_fn=lambda x: Shard(int(x.shape[-1] in (768, 384)))
        )
    return model, optiframe.to_torch(spec, model)


def train(model, optimizer, steps):
    for step in steps:
        for param in model.parameters():
            grad = draw(param.shape, step + 1) ** 3 * (torch.inf if step == 1 else 1)
            if sharding.is_sharded(param):
                grad = distribute_tensor(
                    grad, param.device_mesh, param.placements, src_data_rank=None
                )
            param.grad = grad.to(param.dtype)
        optimizer.step()
    return {name: sharding.whole(x).detach() for name, x in model.named_parameters()}


def assert_near(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)


def check(case, spec, mesh):
    model, optimizer = build(spec, mesh)
    train(model, optimizer, range(3))
    save_sharded(model, optimizer, case)
    checkpoint.save(f"{case}.safetensors", optimizer, model, params=True)
    dist.barrier()
    expected = train(model, optimizer, range(3, 6))
    assert_near(expected, train(*build(spec), range(6)))
    for target in (mesh, None):
        load_sharded(*(by_dcp := build(spec, target)), case)
        checkpoint.load(f"{case}.safetensors", *(by_file := build(spec, target))[::-1])
        for resumed in (by_dcp, by_file):
            found = train(*resumed, range(3, 6))
            torch.testing.assert_close(found, expected, rtol=0, atol=0 if target else 1e-9)
    for param in model.parameters():
        arrays = [x for x in optimizer.state[param].values() if x.ndim]
        assert arrays and all(x.placements == param.placements for x in arrays)
    if spec["name"] != "muon":
        assert not falling_back(optimizer)
        with CommDebugMode() as traffic:
            optimizer.step()
        assert {op.__name__ for op in traffic.get_comm_counts()} == {"all_reduce"}
    optimizer.reset()
    assert not any(x.full_tensor().any() for x in optimizer.state[model.uneven].values() if x.ndim)


def main(rank):
    warnings.filterwarnings("ignore", category=optiframe.OptiframeWarning)
    rendezvous, patience = Path("rendezvous").absolute().as_uri(), datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", rendezvous, patience, world_size=3, rank=rank)
    mesh, spec = init_device_mesh("cpu", (3,)), CASES["adamw-8bit"]
    for case in CASES:
        check(case, CASES[case], mesh)

    with pytest.raises(CheckpointException, match="Missing key"):  # It would cast the codes.
        load_sharded(*build({"name": "adamw"}, mesh), "adamw-8bit")

    cut = {"cut": (16, 384)}  # Two blocks in a row, and three shards.
    model, optimizer = build(spec, mesh, cut)
    assert_near(train(model, optimizer, range(4)), train(*build(spec, None, cut), range(4)))
    assert "cut the blocks" in optimizer.paths()["cut"]

    model = fully_shard(nn.Linear(256, 17, dtype=torch.bfloat16), mesh=mesh)
    train(model, optimizer := optiframe.to_torch(spec, model), [0])
    checkpoint.save("halves.safetensors", optimizer, model)  # This gathers the remainders.
    whole = get_optimizer_state_dict(*build(spec, mesh), options=StateDictOptions(True))
    assert whole["state"]["uneven"]["exp_avg_scales"].shape == (17, 1)

    kernels.cpu_module = lambda: None
    assert_near(train(*build(spec, mesh), range(4)), train(*build(spec), range(4)))
    Path(f"done-{rank}").touch()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, nprocs=3, start_method="fork")
