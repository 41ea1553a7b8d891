"""The conditional gradient, or Frank-Wolfe, method."""

import math
from collections.abc import Hashable
from typing import ClassVar, Literal

from optiframe.base.fields import NonNegative
from optiframe.base.ops import Array, Ops
from optiframe.rules.base import Rule, Scalars, Slots, either_way_round, register_rule


@register_rule("conditional_gradient")
class ConditionalGradient(Rule, frozen=True):
    """p = (1 - lr) p - lr radius s. TensorFlow Addons' rate is 1 - lr.

    s = g / (|g| + eps) keeps each tensor within `radius` in the `frobenius` norm. For the `nuclear`
    norm, s is the product of the first singular vectors of g, with a row for each output.
    Ravi et al. 2018, "Constrained Deep Learning using Conditional Gradient and Applications in
    Computer Vision".
    """

    default_lr: ClassVar = 1e-2

    radius: NonNegative = 0.01
    eps: NonNegative = 1e-7
    norm: Literal["frobenius", "nuclear"] = "frobenius"

    @property
    def canonical(self) -> bool:  # type: ignore[override]
        return self.norm == "nuclear"

    def layout_key(self, layout: tuple[tuple[int, ...], ...]) -> Hashable:
        return either_way_round(layout)

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        return {"share": lr, "radius": self.radius, "eps": self.eps}

    def update(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        if self.norm == "nuclear":
            g = _largest_part(xp, g) if len(g.shape) > 1 else g
            length = xp.norm(g)
        else:
            length = xp.norm(g) + k["eps"]
        return -k["share"] * (p + g * (k["radius"] / xp.where(length > 0, length, 1.0))), {}

    def check(self) -> None:
        if self.norm == "nuclear" and self.eps != 1e-7:
            raise ValueError("eps has no effect with the nuclear norm")


def _largest_part(xp: Ops, g: Array) -> Array:
    """The nearest matrix of rank 1."""
    x = xp.reshape(g, (g.shape[0], math.prod(g.shape[1:])))
    is_tall = x.shape[0] > x.shape[1]
    x = xp.transpose(x) if is_tall else x
    first = xp.eigh(xp.gram(x))[1][:, -1:]
    part = first @ (xp.transpose(first) @ x)
    return xp.reshape(xp.transpose(part) if is_tall else part, g.shape)
