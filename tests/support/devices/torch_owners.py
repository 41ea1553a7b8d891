"""Matrices with owners, on four gloo processes, two of which also form a group of their own.

Each rank saves what it finds for each of `RUNS` and `COUNTED`, and the tests judge that.
"""

import contextlib
import copy
import datetime
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.utils.flop_counter import FlopCounterMode

import optiframe
from optiframe import checkpoint
from optiframe_torch import ops, sharding
from optiframe_torch.step.eager import owners
from support import devices, random_rules

RANKS, CALLS, MIDDLE = 4, range(6), 3


class Whitened(optiframe.Rule, frozen=True):
    """A user's matrix rule, which may go beyond the array interface."""

    canonical, decay_mode = True, "decoupled"
    is_recorded: bool = True

    def slots(self, shape):
        return {"m": optiframe.Slot(), "gram": optiframe.Slot(shape=shape[:1] * 2)}

    def update(self, xp, p, g, s, k):
        m = 0.9 * s["m"] + (g if self.is_recorded else xp.lib.sin(g))
        x = xp.reshape(m, (g.shape[0], -1))
        gram = 0.5 * s["gram"] + x @ x.T
        change = xp.solve(gram + xp.eye(g.shape[0], g), x)
        return -k["lr"] * xp.reshape(change, g.shape), {"m": m, "gram": gram}


class Noisy(optiframe.Rule, frozen=True):
    """It draws from torch's generator in the updates from `start` on."""

    canonical, decay_mode = True, "decoupled"
    start: int = 1

    def slots(self, shape):
        return {"count": optiframe.Slot(shape=())}

    def update(self, xp, p, g, s, k):
        count = xp.lib.add(s["count"], 1)
        return xp.lib.randn_like(g) if count >= self.start else 0 * g, {"count": count}


class Drawn(random_rules.Drawn, frozen=True):
    canonical = True


class Halved(optiframe.Stage, frozen=True):
    """A stage with a flag and no copy of the weights, so its chain has no case for all flags."""

    period: int = 2

    def flags(self, step):
        return {"halved.due": step.ends_period(self.period)}

    def after_rule(self, xp, u, k, flags):
        u.jump(xp, xp.both(flags["halved.due"], flags["applies"]), u.param(xp) / 2)


def register():
    optiframe.register_rule("whitened")(Whitened)
    optiframe.register_rule("noisy")(Noisy)
    optiframe.register_rule("drawn")(Drawn)
    optiframe.register_stage("halved")(Halved)


MUON = {"name": "muon", **devices.CHAIN}
SOAP = {"name": "soap", "precondition_frequency": 2, "eps": 1e-4, **devices.CHAIN}
TOTALS = {"clip_update": 0.01}
SPECS = {
    "muon": MUON,
    "soap": SOAP,
    "normuon": {"name": "normuon", "lr": 0.05, "accumulate": 2, "cautious": True},
    "totals": MUON | TOTALS,
    "8bit muon": MUON | {"precision": {"state": "8bit"}},
    "8bit soap": SOAP | {"max_precondition_dim": 100, "precision": {"state": "8bit"}},
    "adafactor": {"name": "adafactor", "lr": 0.05},
    "own": {"name": "whitened", "lr": 0.1, "halved": {"period": 2}},
    "unrecorded": {"name": "whitened", "is_recorded": False, **devices.CHAIN, **TOTALS},
} | {f"drawn {n}": {"name": "drawn", "lr": 0.1, "seed": n, "has_calls": True} for n in (1, 4)}
RUNS = [
    *(
        (engine, case, "mixed", "")
        for engine in ("fsdp", "ddp")
        for case in SPECS
        if "8" not in case and "drawn" not in case
    ),
    ("fsdp", "drawn 1", "mixed", ""),
    ("fsdp", "drawn 4", "mixed", ""),
    *((engine, "8bit muon", "large", "") for engine in ("fsdp", "ddp")),
    ("hsdp", "8bit soap", "large", "as on a device"),
    ("ddp", "muon", "single", "as on a device"),
    *(("columns", case, "mixed", "") for case in ("muon", "soap")),
    *((engine, "soap", "single", "") for engine in ("fsdp", "ddp", "hsdp")),
    *((engine, "muon", "mixed", "in small rounds") for engine in ("ddp", "hsdp")),
    *(("hsdp", case, "mixed", "as on a device") for case in ("totals", "soap", "unrecorded")),
    *(("hsdp", case, "mixed", "in bfloat16") for case in ("muon", "unrecorded")),
    *((engine, "soap", "mixed", "on two ranks later") for engine in ("fsdp", "ddp")),
    ("fsdp", "muon", "mixed", "on two ranks later, from the portable file"),
    ("compiled ddp", "muon", "single", ""),
]
"""The engine, the spec, the network and what else is special."""
COUNTED = [
    *((engine, "muon", 3) for engine in ("fsdp", "ddp", "hsdp")),
    *((engine, case, 4) for engine in ("fsdp", "ddp") for case in ("soap", "whitened")),
]
"""The engine, the rule and the number of layers. Three layers leave a remainder of each shape."""
APART = {
    "no_sync": "gradients differ",
    "stepping in no_sync": "inside no_sync",
    "join": "or join",
    "absent on one rank": "gradients differ",
}
"""How the ranks come to have their own gradients, and what the warning says."""
EDITS = {
    "a permuted gradient": "gradients differ",
    "a rate": "settings differ",
    "a reset": "counts differ",
    "a weight": "weights differ",
    "a slot": "slots differ",
    "a load": "slots differ",
    "a head under a norm": "gradients differ",
    "a head that overflows": "not finite",
    "a head": None,
    "a harmless load and evaluation": None,
}
"""What sets one rank apart, and what the warning says if they must part."""


class Network(nn.Module):
    """Its loss is a sum over the parameters, so that any layer can be left out of a call."""

    def __init__(self, kind, dtype=torch.float64):
        super().__init__()
        torch.manual_seed(0)
        if kind == "mixed":  # No length divides by 4, and some shards are empty.
            layers = [nn.Linear(5, 7), nn.Linear(5, 7), nn.Linear(7, 2), nn.Conv2d(2, 3, 2)]
            layers += [nn.ConvTranspose1d(5, 3, 2), nn.MultiheadAttention(6, 2), nn.Linear(3, 5)]
            layers[-1].weight = nn.Parameter(torch.randn(6, 5, 3))  # Six experts.
            layers[-1].bias = None
        elif kind == "large":  # Enough for 8 bits, with an empty shard.
            layers = [nn.Linear(64, 67), nn.Linear(1408, 3, bias=False)]
        elif kind == "single":
            layers = [nn.Linear(5, 7)]
        else:
            layers = [nn.TransformerEncoderLayer(16, 2, 64) for _ in range(kind)]
        self.layers = nn.ModuleList(layers).to(dtype)

    def forward(self, call, rank=None):
        """All ranks' mean is the loss without a rank. In call 2, a gradient is infinite."""
        loss = 0
        for at, param in enumerate(self.parameters()):
            if (at + call) % 5 or call == 2:
                generator = torch.Generator().manual_seed(100 * call + at)
                common, own = torch.randn(2, *param.shape, generator=generator).to(param)
                if rank is not None and param.dtype == torch.float64:
                    common = common + (-1) ** rank * own
                common.view(-1)[-1] = torch.inf if (call, at) == (2, 0) else 1
                loss = loss + (common * torch.tanh(param)).sum()
        return loss


def train(model, optimizer, calls, rank=None):
    for call in calls:
        optimizer.zero_grad()
        model(call, rank).backward()
        optimizer.step()


def outcome(optimizer):
    """Each parameter and each tensor of its state, whole."""
    params = optimizer.param_groups[0]["params"]
    every = [{"weight": param.detach()} | optimizer.state[param] for param in params]
    return [
        {name: sharding.whole(x.double()).clone() for name, x in each.items()} for each in every
    ]


def dtype_for(special):
    return torch.bfloat16 if special == "in bfloat16" else torch.float64


def circumstances(special):
    if special == "as on a device":
        return mock.patch.object(ops, "on_host", lambda tensors: False)
    limit = 1 if special == "in small rounds" else owners.ROUND_ELEMENTS
    return mock.patch.object(owners, "ROUND_ELEMENTS", limit)


def wrapped(engine, model, mesh):
    if engine.endswith("ddp"):
        group = mesh.get_group()
        return nn.parallel.DistributedDataParallel(
            model, process_group=group, find_unused_parameters=True
        )

    def placement(param):  # Only the first axis may have uneven shards.
        even = (axis for axis in range(1, param.ndim) if param.shape[axis] % mesh.shape[-1] == 0)
        return Shard(next(even, 0) if engine == "columns" else 0)

    return fully_shard(model, mesh=mesh, shard_placement_fn=placement)


def run(engine, case, kind, special, meshes):
    def build(mesh):
        model = wrapped(engine, Network(kind, dtype_for(special)), mesh)
        given = torch.compile(model, backend="eager") if engine == "compiled ddp" else model
        return model, optiframe.to_torch(SPECS[case], given)

    model, optimizer = build(meshes[engine])
    train(model, optimizer, CALLS[:MIDDLE], rank := dist.get_rank())
    if special.startswith("on two ranks"):
        path, is_portable = f"{engine}-{case}-middle", "portable" in special
        if is_portable:
            checkpoint.save(path, optimizer, model, params=True)
        else:
            dcp.save(dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=path)
        dist.barrier()
        model, optimizer = build(meshes["pair"])
        if is_portable:
            checkpoint.load(path, optimizer, model)
        else:
            dcp.load(saved := dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=path)
            set_state_dict(model, optimizer, model_state_dict=saved[0], optim_state_dict=saved[1])
    train(model, optimizer, CALLS[MIDDLE:], rank)
    return outcome(optimizer), optimizer.paths()["layers.0.weight"]


def counted(case, model):
    """The second step's products and collectives, and the elements that its exchanges bring."""
    by_layer = {"rate": 0.9, "layers": ["layers.*"]}  # Each layer is a cohort.
    optimizer = optiframe.to_torch({"name": case, "layer_decay": by_layer}, model)
    for param in model.parameters():
        param.grad = torch.cos(param.detach())
    optimizer.step()
    gather = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    with (
        FlopCounterMode(display=False) as products,
        CommDebugMode() as traffic,
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as swaps,
        mock.patch.object(dist, gather, wraps=getattr(dist, gather)) as gathers,
    ):
        optimizer.step()
    brought = sum(call.args[0].numel() for call in swaps.call_args_list + gathers.call_args_list)
    return products.get_total_flops(), traffic.get_total_counts(), brought


def apart(how, mesh):
    """Where DDP leaves each rank its own gradients, the outcome and that of a plain optimizer."""
    model, rank = wrapped("ddp", Network("mixed"), mesh), dist.get_rank()
    optimizer = optiframe.to_torch(MUON, model)
    train(model, optimizer, [0], rank)
    plain, alone = copy.deepcopy((model.module, optimizer))

    def step():
        if how == "absent on one rank" and rank == 1:
            optimizer.zero_grad()
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            theirs.grad = ours.grad
        optimizer.step(), alone.step()

    with model.join() if how == "join" else contextlib.nullcontext():
        for call in [1, 3, 4][: 1 + rank if how == "join" else None]:
            optimizer.zero_grad(set_to_none=False)
            with model.no_sync() if "no_sync" in how and call == 1 else contextlib.nullcontext():
                model(call, rank).backward()
                if how == "stepping in no_sync":
                    step()
            if how != "stepping in no_sync":
                step()
        found = outcome(optimizer), outcome(alone), optimizer.paths()["layers.0.weight"]
    return found


def edited(how, mesh):
    """As `apart`, where DDP has averaged the gradients and then rank 1 does something else."""
    torch.manual_seed(0)
    head, *layers = (nn.Linear(5, 7, bias=False).double() for _ in range(3))
    trunk = wrapped("ddp", nn.Sequential(*layers), mesh)
    model, rank = nn.ModuleList([head, trunk] if "head" in how else [trunk]), dist.get_rank()
    spec = {key: x for key, x in MUON.items() if key != "clip_norm" or "norm" in how}
    optimizer, plain = optiframe.to_torch(spec, model), copy.deepcopy([*model.parameters()])
    alone = optiframe.to_torch(spec, [*zip(dict(model.named_parameters()), plain, strict=True)])

    def edit(optimizer, first, last):
        if how == "a permuted gradient":  # The sums of the rows and of the columns stay.
            last.grad = last.grad.flip(0)
        elif how == "a rate":
            optimizer.param_groups[0]["lr"] = 0.01
        elif how == "a reset":
            optimizer.reset()
        elif how == "a weight":
            last.data.mul_(2)
        elif how == "a slot":
            optimizer.state[last]["momentum_buffer"].neg_()
        elif "load" in how:
            saved = copy.deepcopy(optimizer.state_dict())
            saved["state"][1]["momentum_buffer"] *= 1 if "harmless" in how else 2
            optimizer.load_state_dict(saved)
            with optimizer.averaged():
                pass
        else:
            first.grad *= torch.inf if "overflows" in how else 2

    for call in range(3):
        for each in (optimizer, alone):
            params = each.param_groups[0]["params"]
            for at, param in enumerate(params):
                param.grad = torch.eye(7, 5).double() + torch.cos(torch.tensor(at + call))
            if how == "a head" and call == 0:  # The counts then order the matrices differently.
                params[-1].grad = None
                params[0].grad = None if rank == 1 else params[0].grad
            if rank == call == 1:
                edit(each, params[0], params[-1])
            each.step()
    return outcome(optimizer), outcome(alone), [*optimizer.paths().values()][-1]


def with_warnings(function, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = function(*args)
    return *found, [str(x.message) for x in caught if "no longer share" in str(x.message)]


def noisy(engine, mesh, start=1):
    """The noise that each matrix gets in two steps, and the generator's next number."""
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(2 * RANKS)))
    model = model if mesh is None else wrapped(engine, model, mesh)
    optimizer = optiframe.to_torch({"name": "noisy", "lr": 1.0, "start": start}, model)
    for param in model.parameters():
        param.grad = torch.zeros_like(param.detach().zero_())
    torch.manual_seed(0)
    try:
        optimizer.step(), optimizer.step()
    except RuntimeError as error:
        return str(error)
    return [sharding.whole(x.detach()) for x in model.parameters()], torch.rand(())


def lopsided(mesh):
    """The elements that the exchanges bring if one rank owns the only matrix."""
    model = wrapped("ddp", Network("single"), mesh)
    return counted("muon", model)[2]


def missed(mesh):
    """Rank 0 steps alone while the others are in a collective, and they step once it has failed."""
    optimizer = optiframe.to_torch("muon", wrapped("ddp", Network("single"), mesh))
    store, errors = dist.distributed_c10d._get_process_group_store(mesh.get_group()), []

    def step():
        patience = store.timeout
        store.set_timeout(datetime.timedelta(seconds=0.2))
        try:
            optimizer.step()
        except RuntimeError as error:
            errors.append(str(error))
        store.set_timeout(patience)

    if dist.get_rank() == 0:
        step()
    dist.all_reduce(count := torch.ones(()))
    if dist.get_rank() > 0:
        step()
    return errors, count.item()


def main(rank):
    warnings.filterwarnings("ignore", "skipped an update")
    register()
    torch.set_num_threads(1)
    rendezvous, patience = Path("rendezvous").absolute().as_uri(), datetime.timedelta(minutes=3)
    dist.init_process_group("gloo", rendezvous, patience, world_size=RANKS, rank=rank)
    line = init_device_mesh("cpu", (RANKS,))
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
    meshes = dict.fromkeys(["fsdp", "ddp", "compiled ddp"], line)
    meshes |= {"hsdp": square, "columns": square, "pair": square["shards"]}
    found = {}
    for key in RUNS:
        with circumstances(key[-1]):
            found[key] = run(*key, meshes)
    for engine, case, depth in COUNTED:
        models = (wrapped(engine, Network(n), meshes[engine]) for n in (depth, 2 * depth))
        found[engine, case] = [counted(case, model) for model in models]
    found |= {how: with_warnings(apart, how, line) for how in APART}
    found |= {how: with_warnings(edited, how, line) for how in EDITS}
    found |= {(engine, "noisy"): noisy(engine, line) for engine in ("fsdp", "ddp")}
    found |= {"noisy later": noisy("ddp", line, 2), "lopsided": lopsided(line)}
    found["missed"] = missed(line)
    torch.save(found, f"found-{rank}")
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, nprocs=RANKS, start_method="fork")
