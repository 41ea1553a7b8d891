"""What each of four ranks computes and sends in a step of Muon and of SOAP on torch.

The ranks are gloo processes on this machine. Nothing is timed, so the figures are the same on any.
"""

import math
import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import optiframe

RANKS, WIDTH, DEPTH = 4, 128, 4
RULES = {"muon": ("muon", 2), "soap": ("soap", 2), "soap, as it refreshes": ("soap", 11)}
"""The spec, and which step is counted."""


class Traffic(TorchDispatchMode):
    """Counts the collectives, and the bytes that leave this rank if each runs as a ring."""

    def __init__(self):
        super().__init__()
        self.collectives = self.sent = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if types:  # A DTensor turns its operation into plain ones, which come here again.
            return NotImplemented
        name = function.__name__.replace("_", "")
        if "c10d" in function.namespace and name.startswith("all"):
            self.collectives += 1
            self.sent += sent_by(name, args)
        return function(*args, **(kwargs or {}))


def sent_by(name, args):
    """torch's own collectives carry their group, and those of a DTensor its name."""
    boxed = [x for x in args if isinstance(x, torch.ScriptObject)]
    by_name = dist.distributed_c10d._resolve_process_group
    group = dist.ProcessGroup.unbox(boxed[0]) if boxed else by_name(args[-1])
    if name.startswith("alltoall"):
        return args[1].nbytes - args[4][group.rank()] * args[1].itemsize
    if name.startswith("allgather"):
        return args[1 if boxed else 0].nbytes * (group.size() - 1)
    return 2 * (args[0][0] if boxed else args[0]).nbytes * (group.size() - 1) // group.size()


def network():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH) for _ in range(DEPTH)))


def counted(model, spec, steps):
    """The last step's multiplications, collectives and bytes."""
    optimizer = optiframe.to_torch(spec, model)
    for param in model.parameters():
        param.grad = torch.cos(100 * param.detach())
    for _ in range(steps - 1):
        optimizer.step()
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * math.prod(a) * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as products, Traffic() as traffic:
        optimizer.step()
    return products.get_total_flops(), traffic.collectives, traffic.sent


def main(rank, rendezvous):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", rendezvous, world_size=RANKS, rank=rank)
    line = init_device_mesh("cpu", (RANKS,))
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
    engines = {
        "FSDP2": lambda: fully_shard(network(), mesh=line),
        "DDP": lambda: nn.parallel.DistributedDataParallel(network()),
        "HSDP, 2 x 2": lambda: fully_shard(network(), mesh=square),
    }
    size = sum(x.nbytes for x in network().parameters() if x.ndim == 2)
    rows = [
        f"The matrices have {size / 1e6:.2f} MB. Each figure is the largest of any rank.\n",
        "| Rule | Engine | Share of the products | Collectives | MB sent "
        "| Sent / size of the matrices |",
        "|---|---|---|---|---|---|",
    ]
    for name, rule in RULES.items():
        whole = counted(network(), *rule)[0]
        for engine, build in engines.items():
            found = torch.tensor(counted(build(), *rule))
            dist.all_reduce(found, dist.ReduceOp.MAX)
            products, collectives, sent = found.tolist()
            figures = (
                f"{products / whole:.3f} | {collectives} | {sent / 1e6:.2f} | {sent / size:.2f}"
            )
            rows.append(f"| {name} | {engine} | {figures} |")
    if rank == 0:
        print("\n".join(rows), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(main, (Path(folder, "rendezvous").as_uri(),), RANKS)
