"""Shards on the CPU whose mesh is of GPUs, in a group that refuses CPU tensors.

With a GPU, FSDP2 makes them. Without one, they are made here as FSDP2 would.
"""

import contextlib
import copy
import datetime
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import optiframe
from optiframe import checkpoint
from support import DEVICE, devices
from support.devices import torch_ranks
from support.fake_cuda import fake_cuda

SPECS = devices.SPECS | {"noise": {"name": "adam", "gradient_noise": 0.1}}


def backward(model, call, device):
    x, y, _ = (torch.tensor(each, device=device) for each in devices.batch(call))
    nn.functional.mse_loss(model(x), y).backward()


def offloaded(x, mesh):
    return distribute_tensor(x.detach(), mesh, [Shard(0)], src_data_rank=None).cpu()


def shard(model, mesh):
    """Shards `model`, and returns a function that gives it the gradients of a call."""
    if DEVICE == "cuda":
        fully_shard(model, mesh=mesh, offload_policy=CPUOffloadPolicy())
        return lambda call: backward(model, call, DEVICE)
    gathered = copy.deepcopy(model)
    for layer in (model.fc1, model.fc2):
        layer.weight, layer.bias = (nn.Parameter(offloaded(x, mesh)) for x in layer.parameters())

    def differentiate(call):
        gathered.load_state_dict({n: x.cuda().full_tensor() for n, x in model.state_dict().items()})
        gathered.zero_grad()
        backward(gathered, call, "cpu")
        for part, whole in zip(model.parameters(), gathered.parameters(), strict=True):
            part.grad = offloaded(whole.grad, mesh)

    return differentiate


def trained(case, calls, mesh=None, path=None):
    torch.manual_seed(0)
    model = torch_ranks.network()
    differentiate = shard(model, mesh) if mesh else lambda call: backward(model, call, "cpu")
    optimizer = optiframe.to_torch(SPECS[case], model)
    if path:
        checkpoint.load(path, optimizer, model)
    for call in calls:
        optimizer.zero_grad()
        differentiate(call)
        optimizer.step()
    return optimizer, model


def check(case, mesh):
    path = f"{case}-{dist.get_rank()}"
    checkpoint.save(path, *trained(case, devices.FIRST, mesh), params=True)
    checkpoint.save(path, *trained(case, devices.REST, mesh, path), params=True)
    found = trained(case, (), path=path)[1].state_dict()
    expected = trained(case, [*devices.FIRST, *devices.REST])[1].state_dict()
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)


def main(rank, size):
    if DEVICE == "cuda":
        torch.cuda.set_device(rank)
    rendezvous, patience = Path("rendezvous").absolute().as_uri(), datetime.timedelta(minutes=1)
    dist.init_process_group(os.environ["GROUP"], rendezvous, patience, world_size=size, rank=rank)
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda")
    with contextlib.nullcontext() if DEVICE == "cuda" else fake_cuda():
        for case in SPECS:
            check(case, mesh)
    dist.destroy_process_group()


if __name__ == "__main__":
    size = int(os.environ["RANKS"])
    torch.multiprocessing.start_processes(main, (size,), nprocs=size)
