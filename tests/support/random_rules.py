"""Rules that nobody has written: each seed draws one from the whole array interface."""

import contextlib
import math
import random
from unittest import mock

import numpy as np
import torch

import optiframe
import support
from optiframe.rules import RULES
from support.problem import relative_error

SHAPES = [(6, 4), (3, 4, 2), (2, 3, 2, 4), (37, 70), (12,), (1, 5), ()]


def _some_axes(rng, x):
    return tuple(axis for axis in range(len(x.shape)) if rng.random() < 0.5) or None


def _other_shape(rng, size):
    first = rng.choice([n for n in range(1, size + 1) if size % n == 0])
    return first, size // first


def _derived(xp, rng, a, b, has_calls):
    """An array of the shape of `a`, with values near 1."""
    shape, size = tuple(a.shape), math.prod(a.shape)
    kind = rng.choice(
        ["map", "reduce", "reduce", "turn", "reshape", "total", *["call"] * has_calls]
    )
    if kind == "total":
        return a + xp.tanh(xp.total(a * b) / 100)
    if kind == "reduce":
        reduction = rng.choice([xp.sum, xp.mean, xp.max])
        found = reduction(a * b, _some_axes(rng, a))
        return b + xp.tanh(found - xp.mean(found, _some_axes(rng, found)) / 2)
    if kind == "turn" and len(shape) > 1:
        turned = xp.transpose(a, rng.sample(range(len(shape)), len(shape)))
        return (xp.reshape(turned, shape) + b) / 2
    if kind == "reshape":
        x = xp.reshape(a, _other_shape(rng, size))
        return xp.reshape(x - xp.mean(x, rng.randrange(2)), shape) + b / 2
    if kind == "call":
        x = xp.reshape(a, _other_shape(rng, size))
        x = x if x.shape[0] < x.shape[1] else xp.transpose(x)
        gram = x @ xp.transpose(x) / size + xp.eye(x.shape[0], x)
        return xp.reshape(xp.solve(gram, x), shape) + b / 2
    return rng.choice(
        [
            lambda: xp.where(a > b, a, -b),
            lambda: xp.log1p(a * a) - xp.expm1(-xp.abs(b)),
            lambda: (1 + a * a) ** -0.75 + xp.power(1 + b * b, 0.3),
            lambda: xp.cos(a) * xp.maximum(b, 0.5),
        ]
    )()


class Drawn(optiframe.Rule, frozen=True):
    seed: int = 0
    has_calls: bool = False

    def slots(self, shape):
        rows = (*shape[:1], *[1] * len(shape[1:]))
        return {"m": optiframe.Slot(0.5), "rows": optiframe.Slot(1.0, rows)}

    def update(self, xp, p, g, s, k):
        rng, values = random.Random(self.seed), [p, s["m"] * s["rows"], g]
        for at in range(5):  # Each draws apart, so that every shape asks for the same totals.
            a, b = values[-1], rng.choice(values)
            values.append(_derived(xp, random.Random(5 * self.seed + at), a, b, self.has_calls))
        rest = tuple(range(1, len(p.shape)))
        rows = xp.mean(values[-2], rest) if rest else values[-2]
        return -k["lr"] * values[-1], {"m": values[-3], "rows": (s["rows"] + rows) / 2}


@contextlib.contextmanager
def registered():
    with mock.patch.dict(RULES):
        yield optiframe.register_rule("drawn")(Drawn)


@registered()
def error_on_torch(seed, dtype="float64", shapes=SHAPES):
    """The error against NumPy, and what fell back. The seed also draws layouts and members."""
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    members = rng.choice([None, None, 2])
    spec = {"name": "drawn", "lr": 0.1, "seed": seed, "has_calls": seed % 3 == 0}
    names = {f"p{at}": shape for at, shape in enumerate(shapes)}
    axes = {
        name: [rng.randrange(3)] * (len(x) > 2 and rng.random() < 0.5) for name, x in names.items()
    }
    spec["parameters"] = [{"match": name, "stacked": x or 0} for name, x in axes.items()]
    lead = (members,) if members else ()
    start, *grads = ({n: numbers.normal(size=lead + x) for n, x in names.items()} for _ in range(4))

    def laid_out(x):
        order = [*range(x.ndim)] if members else random.Random(seed).sample(range(x.ndim), x.ndim)
        tensor = torch.tensor(x).to(support.DEVICE, getattr(torch, dtype))
        return tensor.permute(order).contiguous().permute([*map(order.index, range(x.ndim))])

    params = {name: torch.nn.Parameter(laid_out(x)) for name, x in start.items()}
    optimizer = optiframe.Optimizer(spec, params, members=members)
    for grad in grads:
        optimizer.step({name: laid_out(x) for name, x in grad.items()})
    expected = support.run(support.make("numpy", spec, start, members=members), grads)
    return relative_error(support.to_numpy(params), expected, start), support.falling_back(
        optimizer.native
    )
