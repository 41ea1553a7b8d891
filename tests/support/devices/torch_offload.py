"""FSDP2 with its shards on the CPU, in a group that refuses CPU tensors."""

import datetime
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import optiframe
from optiframe import checkpoint
from support import DEVICE, devices
from support.devices import torch_ranks

SPECS = devices.SPECS | {"noise": {"name": "adam", "gradient_noise": 0.1}}


def train(model, optimizer, calls, device):
    for call in calls:
        x, y, _ = (torch.tensor(each, device=device) for each in devices.batch(call))
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()


def check(case, mesh):
    def build(is_sharded):
        torch.manual_seed(0)
        model = torch_ranks.network()
        if is_sharded:
            fully_shard(model, mesh=mesh, offload_policy=CPUOffloadPolicy(DEVICE == "cuda"))
        return model, optiframe.to_torch(SPECS[case], model)

    train(*(first := build(True)), devices.FIRST, DEVICE)
    checkpoint.save(path := f"{case}-{dist.get_rank()}", *first[::-1], params=True)
    checkpoint.load(path, *(second := build(True))[::-1])
    train(*second, devices.REST, DEVICE)
    checkpoint.save(path, *second[::-1], params=True)
    checkpoint.load(path, *(found := build(False))[::-1])
    train(*(expected := build(False)), [*devices.FIRST, *devices.REST], "cpu")
    torch.testing.assert_close(found[0].state_dict(), expected[0].state_dict(), rtol=0, atol=1e-9)


def main(rank, size):
    rendezvous, patience = Path("rendezvous").absolute().as_uri(), datetime.timedelta(minutes=1)
    dist.init_process_group(os.environ["GROUP"], rendezvous, patience, world_size=size, rank=rank)
    mesh = DeviceMesh.from_group(dist.group.WORLD, DEVICE)
    for case in SPECS:
        check(case, mesh)
    dist.destroy_process_group()


if __name__ == "__main__":
    size = int(os.environ["RANKS"])
    torch.multiprocessing.start_processes(main, (size,), nprocs=size)
