"""LARS."""

from typing import ClassVar

from optiframe.base.fields import NonNegative, Positive
from optiframe.base.ops import Array, Ops
from optiframe.rules.arithmetic import trust_ratio
from optiframe.rules.base import Scalars, Slots, register_rule
from optiframe.rules.sgd import MomentumRule


@register_rule("lars")
class Lars(MomentumRule, frozen=True):
    """Momentum on u = g trust_coefficient |p| / (|g| + eps), where g includes the L2 decay.

    Norms are per tensor, and u = g if either is 0.
    You, Gitman and Ginsburg 2017, "Large Batch Training of Convolutional Networks".
    """

    default_lr: ClassVar = 1.0
    decay_mode: ClassVar = "l2"

    momentum: NonNegative = 0.9
    lr_in_momentum: bool = True
    trust_coefficient: Positive = 1e-3
    eps: NonNegative = 0.0

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        return {
            "lr": lr,
            "momentum": self.momentum,
            "trust": self.trust_coefficient,
            "eps": self.eps,
        }

    def update(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        return self.descend(
            g * trust_ratio(xp, k["trust"] * xp.norm(p), xp.norm(g), k["eps"]), s, k
        )
