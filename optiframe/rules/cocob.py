"""COCOB."""

from typing import Annotated, ClassVar

from msgspec import Meta

from optiframe.base.fields import Positive
from optiframe.base.ops import Array, Ops
from optiframe.rules.base import EXACT, Rule, Scalars, Slot, Slots, register_rule


@register_rule("cocob")
class Cocob(Rule, frozen=True):
    """Each weight is its start plus lr w, where w is a bet on the sign of its gradients.

    L = max(L, |g|), starting at eps,  G += |g|,  S += g,  R = max(R - g w, 0)
    w = -S (L + R) / (L max(G + L, alpha L))

    Orabona and Tommasi 2017, "Training Deep Networks without Learning Rates Through Coin Betting".
    """

    default_lr: ClassVar = 1.0
    start_options: ClassVar = ("eps",)

    alpha: Annotated[float, Meta(ge=1)] = 100.0
    eps: Positive = 1e-8

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        sums = dict.fromkeys(("abs_sum", "grad_sum", "reward", "bet"), EXACT)
        return {"max_abs": Slot(self.eps, kind="exact"), **sums}

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        return {"lr": lr, "alpha": self.alpha}

    def after_replacement(self, xp: Ops, p: Array, s: Slots) -> Slots:
        return {name: slot.first_value(xp, p) for name, slot in self.slots(()).items()}

    def update(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        bound = xp.maximum(s["max_abs"], xp.abs(g))
        sizes, total = s["abs_sum"] + xp.abs(g), s["grad_sum"] + g
        reward = xp.maximum(s["reward"] - g * s["bet"], 0.0)
        bet = -total / xp.maximum(sizes + bound, k["alpha"] * bound) * (1 + reward / bound)
        slots = {"max_abs": bound, "abs_sum": sizes, "grad_sum": total, "reward": reward}
        return k["lr"] * (bet - s["bet"]), slots | {"bet": bet}
