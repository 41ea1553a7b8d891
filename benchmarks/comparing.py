"""The time that `compare` takes to say that two sides agree, where one cannot be read."""

import time

import keras
import optax
import torch
from torch.optim import lr_scheduler

import optiframe


def annealed(params):
    optimizer = torch.optim.Adam(params, 2.5e-4, eps=1e-5)
    return lr_scheduler.LambdaLR(optimizer, lambda n: 1 - n // 320 / 488)


def cosine(params):
    return lr_scheduler.CosineAnnealingLR(torch.optim.Adam(params, 1e-3), 100_000)


def clipped(params):
    optimizer = torch.optim.Adam(params, 1e-3)
    optimizer.register_step_pre_hook(lambda *_: torch.nn.utils.clip_grad_value_(params, 0.5))
    return optimizer


class OwnAdam(keras.optimizers.Adam):
    pass


def deep():
    return torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(75)))


CASES = {
    "Adam, torch and optax": lambda: (torch.optim.Adam, optax.adam(1e-3)),
    "PPO's annealing": lambda: (
        annealed,
        optax.adam(lambda n: 2.5e-4 * (1 - n // 320 / 488), eps=1e-5),
    ),
    "A cosine of 100,000 steps": lambda: (
        cosine,
        optax.adam(optax.cosine_decay_schedule(1e-3, 100_000)),
    ),
    "A hook that clips": lambda: (clipped, optax.chain(optax.clip(0.5), optax.adam(1e-3))),
    "A Keras subclass": lambda: (keras.optimizers.Adam(), OwnAdam()),
    "AdamW on 150 tensors": lambda: (
        torch.optim.AdamW,
        optax.adamw(1e-3, weight_decay=0.01),
        deep(),
    ),
}


def plain_loop():
    """The peer: the 10,000 steps that a person would make by hand, with the gap after each."""
    start = time.perf_counter()
    shapes = [(10, 8), (8, 16), (16,), (16,), (16,), (16, 6), (6,)]
    models = [[torch.zeros(x, requires_grad=True) for x in shapes] for _ in "ab"]
    optimizers = [*map(torch.optim.Adam, models)]
    for _ in range(10_000):
        for a, b in zip(*models, strict=True):
            a.grad = b.grad = torch.randn_like(a)
        for optimizer in optimizers:
            optimizer.step()
        assert all(map(torch.allclose, *models))
    return time.perf_counter() - start


if __name__ == "__main__":
    peer = plain_loop()
    print(f"A plain loop over two torch optimizers takes {peer:.1f} s.\n")
    print("| Sides | Horizon | Seconds | The loop's time over ours |\n|---|---|---|---|")
    for title, make in CASES.items():
        arguments, start = make(), time.perf_counter()
        report = optiframe.compare(*arguments, quiet=True)
        seconds = time.perf_counter() - start
        report.check()
        print(
            f"| {title} | {report.horizon:,} | {seconds:.0f} | {peer / seconds:.2f} |", flush=True
        )
