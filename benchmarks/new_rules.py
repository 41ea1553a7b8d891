"""Muon, schedule-free, AdEMAMix, Adafactor and SOAP, each beside a reference implementation."""

import optax
import pytorch_optimizer
import schedulefree
import torch
from jax_cpu import plain
from timing import interleaved, print_table
from torch_cpu import ours, parameters
from workloads import MODELS

import optiframe

SIZES = {"small": 1.0, "medium": 3.0}


def trained(optimizer):
    optimizer.train()
    return optimizer.step


def stock_muon(params):
    muon = torch.optim.Muon([p for p in params if p.ndim == 2], adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW([p for p in params if p.ndim != 2], weight_decay=0.1, fused=True)
    return lambda: (muon.step(), adamw.step())


def fastest(cls):
    return [lambda p, mode=mode: cls(p, foreach=mode).step for mode in (True, False)]


TORCH = [
    ("torch.optim.Muon", {"name": "muon", "ns_precision": "bfloat16"}, [stock_muon]),
    ("torch.optim.Adafactor", {"name": "adafactor"}, fastest(torch.optim.Adafactor)),
    (
        "schedulefree",
        {"name": "schedule_free_adamw"},
        [lambda p: trained(schedulefree.AdamWScheduleFree(p))],
    ),
    (
        "schedulefree",
        {"name": "schedule_free_sgd"},
        [lambda p: trained(schedulefree.SGDScheduleFree(p))],
    ),
    ("pytorch_optimizer", {"name": "ademamix"}, [lambda p: pytorch_optimizer.AdEMAMix(p).step]),
    # A refresh in every burst, so that the median includes its cost.
    (
        "pytorch_optimizer",
        {"name": "soap", "precondition_frequency": 6},
        [lambda p: pytorch_optimizer.SOAP(p, precondition_frequency=6).step],
    ),
]
OPTAX_ADAFACTOR = {"eps": [1e-30, 1e-3], "eps_mode": "add", "factored_axes": "largest"}
JAX = [
    ({"name": "muon"}, optax.contrib.muon(1e-3, weight_decay=0.1)),
    ({"name": "adafactor", "min_factored_size": 128, **OPTAX_ADAFACTOR}, optax.adafactor(1e-2)),
    ({"name": "schedule_free_adamw"}, optax.contrib.schedule_free_adamw()),
    ({"name": "schedule_free_sgd"}, optax.contrib.schedule_free_sgd()),
    ({"name": "ademamix"}, optax.contrib.ademamix(1e-3)),
]


def ratio(mine, peers, seconds):
    times = interleaved({"ours": mine} | dict(enumerate(peers)), seconds)
    return f"{min(times[i] for i in range(len(peers))) / times['ours']:.2f}"


def rows():
    for peer, spec, builders in TORCH:
        spec, cells = spec | {"on_nonfinite": "ignore"}, []
        for size, seconds in SIZES.items():
            peers = [build(parameters(MODELS[size])) for build in builders]
            cells.append(ratio(ours(spec, MODELS[size]), peers, seconds))
        yield spec["name"], "torch", peer, *cells
    for spec, tx in JAX:
        mine = optiframe.to_optax(spec | {"on_nonfinite": "ignore"})
        cells = [
            ratio(plain(mine, MODELS[size]), [plain(tx, MODELS[size])], seconds)
            for size, seconds in SIZES.items()
        ]
        yield spec["name"], "JAX", "optax", *cells


def main():
    print_table(["rule", "on", "against", *SIZES], rows())


if __name__ == "__main__":
    main()
