"""AdamW with compact state on the CPU: its bytes, error, time and peak memory, beside its peers'.

Ours has its defaults, so it checks the gradients and keeps the remainders of bfloat16 weights. The
peers do neither, and torch keeps its moments in the weights' dtype. The peaks are read from Linux.
"""

import functools
import multiprocessing
import os
import re
from pathlib import Path

import bitsandbytes
import numpy as np
import torch
import torchao.optim
from timing import interleaved, print_table
from torch_cpu import parameters
from workloads import ADAMW, MODELS, SECONDS

import optiframe

SETTINGS = {"lr": ADAMW["lr"], "weight_decay": ADAMW["weight_decay"]}
FUSED, EIGHT_BITS = "torch fused", "ours, 8bit"
QUICK = {FUSED: functools.partial(torch.optim.AdamW, fused=True, **SETTINGS)} | {
    f"ours, {state}": functools.partial(optiframe.to_torch, ADAMW | {"precision": {"state": state}})
    for state in ("float32", "bfloat16", "8bit")
}
SLOW = {
    "bitsandbytes AdamW8bit": functools.partial(bitsandbytes.optim.AdamW8bit, **SETTINGS),
    "torchao AdamW8bit": functools.partial(torchao.optim.AdamW8bit, **SETTINGS),
}
OPTIMIZERS = QUICK | SLOW
SHAPES = MODELS["large"]
ERROR_STEPS = 1000


def errors():
    """The RMS error of each optimizer's updates over the RMS of torch's, for each half and in all.

    An element's gradients are Student's t with 3 degrees of freedom, times a log-normal scale of
    its own. So the tails are heavy both in time and within a block.
    """
    rng, shape = np.random.default_rng(0), (512, 512)
    scales = 1e-3 * rng.lognormal(size=shape)
    params = [torch.nn.Parameter(torch.zeros(shape)) for _ in OPTIMIZERS]
    optimizers = [build([p]) for build, p in zip(OPTIMIZERS.values(), params, strict=True)]
    wrong, whole = np.zeros((len(params), 2)), np.zeros(2)
    for step in range(ERROR_STEPS):
        half = 2 * step // ERROR_STEPS
        grad = torch.tensor(0.1**half * scales * rng.standard_t(3, shape), dtype=torch.float32)
        for param, optimizer in zip(params, optimizers, strict=True):
            param.detach().zero_()  # The new weight is then the update, with no decay in it.
            param.grad = grad.clone()
            optimizer.step()
        updates = torch.stack(params).detach()
        wrong[:, half] += (updates - updates[0]).square().sum((1, 2)).numpy()
        whole[half] += updates[0].square().sum().item()
    for name, squares in zip(OPTIMIZERS, wrong, strict=True):
        shares = (*squares / whole, squares.sum() / whole.sum())
        yield name, *(f"{share**0.5:.1%}" for share in shares)


def storages(value):
    """The bytes of each piece of memory that the state refers to, by its address."""
    if hasattr(value, "__tensor_flatten__"):  # torchao wraps its codes and scales in one tensor.
        value = {name: getattr(value, name) for name in value.__tensor_flatten__()[0]}
    if isinstance(value, dict):
        return {at: size for item in value.values() for at, size in storages(item).items()}
    if isinstance(value, torch.Tensor):
        return {value.untyped_storage().data_ptr(): value.untyped_storage().nbytes()}
    return {}


def step_times(optimizers):
    """The slow peers have turns of their own, or the quick ones would get only a few."""
    seconds = 3 * SECONDS["large"]
    slow = interleaved({name: optimizers[name].step for name in SLOW}, seconds / 3, burst=1)
    return slow | interleaved({name: optimizers[name].step for name in QUICK}, seconds)


class Transformer(torch.nn.Module):
    """A language model whose parameters have the large model's shapes."""

    def __init__(self, dtype):
        super().__init__()
        tokens, width = SHAPES[0]
        self.embedding = torch.nn.Embedding(tokens, width, dtype=dtype)
        layers = (
            torch.nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True, dtype=dtype)
            for _ in range(SHAPES.count((width, width)))
        )
        self.layers = torch.nn.Sequential(*layers, torch.nn.LayerNorm(width, dtype=dtype))

    def forward(self, rows):
        logits = self.layers(self.embedding(rows)) @ self.embedding.weight.T
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows.roll(-1).flatten())


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_of_training(name, dtype):
    """How far the process grows for a model, its optimizer and three steps on 2 x 64 tokens.

    The libraries' mapped code, such as LLVM's, is left out, since it does not grow with the model.
    """
    rows = torch.randint(SHAPES[0][0], (2, 64))
    before = resident("RssAnon")
    model = Transformer(dtype)
    optimizer = OPTIMIZERS[name](model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        model(rows).backward()
        optimizer.step()
    return resident("VmHWM") - resident("RssFile") - before


def peaks(dtype):
    """Each peak is measured in a new process, forked from one that has only made the imports."""
    # glibc would keep freed arrays for later use, and a peak would depend on their order.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(2**16)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["bitsandbytes", "torchao.optim", "optiframe"])
    with context.Pool(1, maxtasksperchild=1) as pool:
        return {name: pool.apply(peak_of_training, (name, dtype)) for name in OPTIMIZERS}


def costs(dtype):
    count = sum(torch.Size(shape).numel() for shape in SHAPES)
    made = {name: build(parameters(SHAPES, dtype=dtype)) for name, build in OPTIMIZERS.items()}
    times, grown = step_times(made), peaks(dtype)
    for name, optimizer in made.items():
        yield (
            name,
            f"{sum(storages(dict(optimizer.state)).values()) / count:.2f}",
            f"{times[name] * 1e3:,.1f}",
            f"{times[FUSED] / times[name]:.2f}",
            f"{times[name] / times[EIGHT_BITS]:.2f}",
            f"{grown[name] / 1e6:,.0f}",
        )


def main():
    title = f"RMS error of the update, {ERROR_STEPS:,} steps"
    print_table([title, "before the gradients shrink tenfold", "after", "whole run"], errors())
    columns = ["bytes of state a parameter", "ms a step", "torch's time over it"]
    columns += ["its time over our 8bit's", "peak MB of training"]
    for dtype in ("float32", "bfloat16"):
        print_table([f"large model, {dtype} weights", *columns], costs(getattr(torch, dtype)))


if __name__ == "__main__":
    main()
