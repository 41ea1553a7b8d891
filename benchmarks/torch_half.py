"""AdamW on bfloat16 parameters on the CPU, against torch's fused kernel and optimi's Kahan sums."""

import functools

import optimi
import torch
from timing import LEGEND, cell, interleaved, print_table
from torch_cpu import parameters, print_bandwidth
from workloads import ADAMW, MODELS, SECONDS, unchecked

import optiframe

SETTINGS = {"lr": ADAMW["lr"], "weight_decay": ADAMW["weight_decay"]}
OURS = {
    "ours": functools.partial(optiframe.to_torch, ADAMW),
    "unchecked": functools.partial(optiframe.to_torch, unchecked(ADAMW)),
}
FUSED = functools.partial(torch.optim.AdamW, fused=True, **SETTINGS)
KAHAN = functools.partial(optimi.AdamW, kahan_sum=True, **SETTINGS)
PEERS = {
    "torch fused": {"fused": FUSED},
    "optimi with Kahan sums": {
        f"foreach={mode}": functools.partial(KAHAN, foreach=mode) for mode in (False, True)
    },
}


def stepper(build, shapes):
    return build(parameters(shapes, dtype=torch.bfloat16)).step


def compare(modes):
    """For each model: a cell, against the peer's fastest mode."""
    for size, shapes in MODELS.items():
        steps = {name: stepper(build, shapes) for name, build in (OURS | modes).items()}
        times = interleaved(steps, 3 * SECONDS[size])
        yield cell(min(times[name] for name in modes), times)


def traffic(shapes):
    # Ours reads and writes the weight and its remainder (2 bytes each) and two float32 moments, and
    # reads the gradient twice, once for the check. torch's moments are bfloat16.
    return {
        "AdamW": (stepper(OURS["ours"], shapes), 28),
        "torch's fused AdamW": (stepper(FUSED, shapes), 14),
    }


def main():
    print(LEGEND)
    rows = ((peer, *compare(modes)) for peer, modes in PEERS.items())
    print_table(["bfloat16 AdamW against", *MODELS], rows)
    print_bandwidth("large model, bfloat16", MODELS["large"], traffic(MODELS["large"]))


if __name__ == "__main__":
    main()
