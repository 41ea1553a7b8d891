"""Fromage."""

from typing import ClassVar

from optiframe.base.fields import NonNegative
from optiframe.base.ops import Array, Ops
from optiframe.rules.arithmetic import trust_ratio
from optiframe.rules.base import Rule, Scalars, Slots, register_rule


@register_rule("fromage")
class Fromage(Rule, frozen=True):
    """p = (p - lr g |p|/|g|) / sqrt(1 + lr^2), with each tensor's norms, of at least min_norm.

    Bernstein et al. 2020, "On the distance between two neural networks and the stability of
    learning".
    """

    default_lr: ClassVar = 1e-2

    min_norm: NonNegative = 1e-6

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        root = xp.sqrt(1 + lr * lr)
        return {"size": -lr / root, "pull": lr * lr / (root * (1 + root)), "least": self.min_norm}

    def update(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        size, length = (xp.maximum(xp.norm(x), k["least"]) for x in (p, g))
        return k["size"] * trust_ratio(xp, size, length) * g - k["pull"] * p, {}
