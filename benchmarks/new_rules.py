"""Muon, schedule-free, AdEMAMix, Adafactor, SOAP and LaProp, each beside another library's."""

import functools

import optax
import pytorch_optimizer
import schedulefree
import torch
from jax_cpu import plain
from timing import LEGEND, cell, interleaved, print_table
from torch_cpu import ours, parameters, stock_muon
from workloads import HALF_MUON, MODELS, unchecked

import optiframe

SIZES = {"small": 1.0, "medium": 3.0}
STEPS_PER_CALL = {"soap": 5}
"""So that each burst holds three of the refreshes that come every ten steps."""


def trained(optimizer):
    optimizer.train()
    return optimizer.step


def fastest(cls):
    return [lambda p, mode=mode: cls(p, foreach=mode).step for mode in (True, False)]


TORCH = [
    ("torch.optim.Muon, which rounds to bfloat16", {"name": "muon"}, [stock_muon]),
    ("torch.optim.Muon", HALF_MUON, [stock_muon]),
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
    ("pytorch_optimizer", {"name": "soap"}, [lambda p: pytorch_optimizer.SOAP(p).step]),
    ("pytorch_optimizer", {"name": "laprop"}, fastest(pytorch_optimizer.LaProp)),
]
OPTAX_ADAFACTOR = {"eps": [1e-30, 1e-3], "eps_mode": "add", "factored_axes": "largest"}
JAX = [
    ({"name": "muon"}, optax.contrib.muon(1e-3, weight_decay=0.1)),
    ({"name": "adafactor", "min_factored_size": 128, **OPTAX_ADAFACTOR}, optax.adafactor(1e-2)),
    ({"name": "schedule_free_adamw"}, optax.contrib.schedule_free_adamw()),
    ({"name": "schedule_free_sgd"}, optax.contrib.schedule_free_sgd()),
    ({"name": "ademamix"}, optax.contrib.ademamix(1e-3)),
]


def repeated(step, times):
    for _ in range(times):
        step()


def compare(spec, build, peers, size):
    """A cell, against the best peer."""
    shapes, steps = MODELS[size], STEPS_PER_CALL.get(spec["name"], 1)
    calls = {"ours": build(spec, shapes), "unchecked": build(unchecked(spec), shapes)}
    calls |= dict(enumerate(peers))
    calls = {name: functools.partial(repeated, call, steps) for name, call in calls.items()}
    times = {name: time / steps for name, time in interleaved(calls, SIZES[size]).items()}
    return cell(min(times[i] for i in range(len(peers))), times)


def ours_on_torch(spec, shapes):
    return ours(spec, parameters(shapes))


def ours_on_jax(spec, shapes):
    return plain(optiframe.to_optax(spec), shapes)


def rows():
    for peer, spec, builders in TORCH:
        cells = [
            compare(
                spec, ours_on_torch, [build(parameters(MODELS[size])) for build in builders], size
            )
            for size in SIZES
        ]
        yield ", ".join(spec.values()), "torch", peer, *cells
    for spec, tx in JAX:
        cells = [compare(spec, ours_on_jax, [plain(tx, MODELS[size])], size) for size in SIZES]
        yield spec["name"], "JAX", "optax", *cells


def main():
    print(LEGEND)
    print_table(["rule", "on", "against", *SIZES], rows())


if __name__ == "__main__":
    main()
