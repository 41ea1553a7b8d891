"""SM3."""

import functools
from collections.abc import Hashable
from typing import ClassVar

from optiframe.base.fields import Beta, NonNegative
from optiframe.base.ops import Array, Ops
from optiframe.rules.arithmetic import blend
from optiframe.rules.base import POSITIVE, SIGNED, Rule, Scalars, Slot, Slots, register_rule


@register_rule("sm3")
class SM3(Rule, frozen=True):
    """Adagrad that keeps, along each axis, only the maximum of v over the other axes.

    v = (the least of an element's maxima) + g^2
    m = momentum m + (1 - momentum) g / sqrt(v + eps);  p -= lr m

    Anil et al. 2019, "Memory-Efficient Adaptive Optimization".
    """

    default_lr: ClassVar = 0.1
    canonical: ClassVar = True

    momentum: Beta = 0.9
    eps: NonNegative = 1e-8

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        axes = range(len(shape))
        if len(shape) < 2:
            return {"exp_avg": SIGNED, "sum": POSITIVE}
        maxima = {f"max_{i}": tuple(shape[i] if j == i else 1 for j in axes) for i in axes}
        return {"exp_avg": SIGNED} | {name: Slot(shape=x) for name, x in maxima.items()}

    def layout_key(self, layout: tuple[tuple[int, ...], ...]) -> Hashable:
        return frozenset(map(frozenset, layout))

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        k = {"b1": self.momentum, "1-b1": xp.complement(self.momentum)}
        return k | {"lr": lr, "eps": self.eps}

    def update(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        axes = range(len(g.shape))
        if "sum" in s:
            v = s["sum"] + g * g
            slots = {"sum": v}
        else:
            v = functools.reduce(xp.minimum, (s[f"max_{i}"] for i in axes)) + g * g
            slots = {f"max_{i}": xp.max(v, tuple(j for j in axes if j != i)) for i in axes}
        m = blend(s["exp_avg"], g / xp.sqrt(xp.where(v > 0, v + k["eps"], 1.0)), k, "b1")
        return -k["lr"] * m, {"exp_avg": m, **slots}
