"""DDP, FSDP2 and ZeRO on two gloo processes."""

import datetime
import os
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.debug import CommDebugMode

import optiframe
import optiframe_torch
import support
from optiframe import checkpoint
from support import devices, pages


def network():
    fc1, fc2 = nn.Linear(*devices.WIDTHS[:2]), nn.Linear(*devices.WIDTHS[1:])
    return nn.Sequential(OrderedDict(fc1=fc1, tanh=nn.Tanh(), fc2=fc2)).double()


def train(model, optimizer, calls, rows=slice(None)):
    fc1 = getattr(model, "module", model).fc1
    for call in calls:
        x, y, poison = devices.batch(call)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(torch.tensor(x[rows])), torch.tensor(y[rows])).backward()
        grad = fc1.bias.grad
        if not hasattr(grad, "to_local"):
            grad[-1] += poison
        elif dist.get_rank() == 1:
            grad.to_local()[-1] += poison
        optimizer.step()


def save_sharded(model, optimizer, folder):
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)


def load_sharded(model, optimizer, folder):
    weights, state = get_state_dict(model, optimizer)
    saved = {"model": weights, "optimizer": state}
    dcp.load(saved, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
    )


def run(engine, case, mesh):
    def build():
        model = network()
        if engine == "ddp":
            model = nn.parallel.DistributedDataParallel(model)
        else:
            for module in (model.fc1, model):
                fully_shard(module, mesh=mesh)
        return model, optiframe.to_torch(devices.SPECS[case], model)

    rows = slice(dist.get_rank(), None, 2)
    model, optimizer = build()
    checkpoint.load(f"{case}-start", optimizer, model)
    train(model, optimizer, devices.FIRST, rows)
    checkpoint.save(f"{engine}-{case}-middle", optimizer, model, params=True)
    save_sharded(model, optimizer, f"{engine}-{case}-dcp")
    dist.barrier()
    for route in ("dcp", "middle", "unbroken"):
        if route == "unbroken":
            resumed = model, optimizer
        elif route == "dcp":
            load_sharded(*(resumed := build()), f"{engine}-{case}-dcp")
        else:
            resumed = build()
            checkpoint.load(f"{engine}-{case}-middle", *resumed[::-1])
        train(*resumed, devices.REST, rows)
        if "moving_average" in devices.SPECS[case]:
            check_averaged(*resumed)
        if engine == "fsdp":
            check_sharded(resumed[1])
        name = f"{engine}-{case}-{route}-end-{dist.get_rank()}"
        checkpoint.save(name, *resumed[::-1], params=True)
    if engine == "fsdp" and case in ("adamw", "lamb", "sgd"):
        with CommDebugMode() as traffic:
            optimizer.step()
        # Only kernels add up a norm's parts. Without them, a tensor goes to an owner.
        has_owners = case != "adamw" and os.getenv("TRITON_INTERPRET") == "0"
        expected = {"all_reduce", *["alltoall_base_"] * has_owners}
        assert {op.__name__ for op in traffic.get_comm_counts()} == expected
    if engine == "fsdp" and "lookahead" in devices.SPECS[case]:
        check_replaced(optimizer)
    return optimizer


@torch.no_grad()
def check_replaced(optimizer):
    """Only the second rank's shard of a bias changes, and both ranks must restart it."""
    bias = optimizer.param_groups[0]["params"][1]
    if dist.get_rank() == 1:
        bias.to_local().fill_(10)
    expected = bias.full_tensor()
    optimizer.param_groups[0]["lr"] = 0.0
    optimizer.step(), optimizer.step()
    torch.testing.assert_close(bias.full_tensor(), expected, rtol=0, atol=1e-12)


def consolidated(optimizer):
    optimizer.consolidate_state_dict()
    saved = [optimizer.state_dict() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(saved)
    return saved[0]


def run_zero(case):
    """Halfway, and again at the end, the state goes through the consolidated state dict."""

    def build():
        model, spec = nn.parallel.DistributedDataParallel(network()), devices.SPECS[case]
        cls = optiframe_torch.Optimizer
        return model, ZeroRedundancyOptimizer(model.parameters(), cls, spec=spec)

    (model, optimizer), rows = build(), slice(dist.get_rank(), None, 2)
    checkpoint.load(f"{case}-start", optiframe.to_torch(devices.SPECS[case], model), model)
    train(model, optimizer, devices.FIRST, rows)
    second, resumed = build()
    second.load_state_dict(model.state_dict())
    resumed.load_state_dict(consolidated(optimizer))
    train(second, resumed, devices.REST, rows)
    plain = optiframe.to_torch(devices.SPECS[case], second.module)
    plain.load_state_dict(consolidated(resumed))
    assert resumed.optim.metrics == plain.metrics
    if "moving_average" in devices.SPECS[case]:
        expected = {name: x.clone() for name, x in plain.average.items()}
        with resumed.optim.averaged():
            torch.testing.assert_close(dict(second.module.named_parameters()), expected)
            best = second.module.state_dict()
        torch.testing.assert_close(dict(best), expected)
    checkpoint.save(f"zero-{case}-end-{dist.get_rank()}", plain, second.module, params=True)


def check_zero_under_another_spec():
    def build(**settings):
        spec = {"name": "adam", **settings}
        return ZeroRedundancyOptimizer(model.parameters(), optiframe_torch.Optimizer, spec=spec)

    model = network()
    train(model, first := build(lr=0.1), [0])
    first.param_groups[0]["eps"] = 0.5
    (second := build(lr=0.01)).load_state_dict(consolidated(first))
    with pytest.warns(optiframe.OptiframeWarning, match="lr was 0.1 and is now 0.01"):
        train(model, second, [0])
    assert [second.param_groups[0][key] for key in ("lr", "eps")] == [0.01, 0.5]
    assert (second.optim.metrics["step"], second.optim.metrics["lr"]) == (2, 0.01)


def check_shards_without_the_model(mesh):
    model = fully_shard(network(), mesh=mesh)
    optimizer = optiframe.to_torch({"name": "adam", "moving_average": True}, model.parameters())
    train(model, optimizer, [0, 0])
    check_averaged(model, optimizer)


@torch.no_grad()
def check_averaged(model, optimizer):
    x = torch.tensor(devices.batch(0)[0])
    before = model(x)
    with optimizer.averaged():
        averaged = model(x)
    assert torch.equal(model(x), before)
    whole = network()
    with optimizer.averaged():
        best = model.state_dict()
    for target, value in zip(whole.parameters(), best.values(), strict=True):
        target.copy_(value.full_tensor() if hasattr(value, "full_tensor") else value)
    assert torch.equal(whole(x), averaged) and not torch.equal(averaged, before)
    model(x)  # Saving comes next, and must cope with gathered weights.


def check_sharded(optimizer):
    for param in optimizer.param_groups[0]["params"]:
        for name, slot in optimizer.state[param].items():
            is_whole = name.startswith(("gram", "basis", "row_", "col_", "weight_sample"))
            if getattr(slot, "ndim", 0) and not is_whole:
                assert (slot.placements, slot.device_mesh) == (param.placements, param.device_mesh)


def join(rank):
    rendezvous, patience = Path("rendezvous").absolute().as_uri(), datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", rendezvous, patience, world_size=2, rank=rank)
    return init_device_mesh("cpu", (2,))


def main(rank):
    mesh = join(rank)
    for engine in ("ddp", "fsdp"):
        for case in devices.SPECS:
            run(engine, case, mesh)
    for case in devices.SPECS:
        run_zero(case)
    check_zero_under_another_spec()
    check_shards_without_the_model(mesh)
    for _, title, _, code in pages.blocks(support.ROOT / "docs" / "distributed.md"):
        if title == "train.py":
            exec(code, {})
    assert not dist.is_initialized()  # The manual's script ends the group.


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
