"""Lion."""

from typing import ClassVar

from optiframe.base.fields import Beta
from optiframe.base.ops import Array, Ops
from optiframe.rules.arithmetic import beta_scalars, blend
from optiframe.rules.base import SIGNED, Rule, Scalars, Slot, Slots, register_rule


@register_rule("lion")
class Lion(Rule, frozen=True):
    """p -= lr sign(b1 m + (1 - b1) g), then m = b2 m + (1 - b2) g.

    Chen et al. 2023, "Symbolic Discovery of Optimization Algorithms".
    """

    default_lr: ClassVar = 1e-4
    decay_mode: ClassVar = "decoupled"

    betas: tuple[Beta, Beta] = (0.9, 0.99)

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {"exp_avg": SIGNED}

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        return beta_scalars(xp, self.betas) | {"lr": lr}

    def update(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        direction = xp.sign(blend(s["exp_avg"], g, k, "b1"))
        return -k["lr"] * direction, {"exp_avg": blend(s["exp_avg"], g, k, "b2")}
