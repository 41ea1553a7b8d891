"""Averaged stochastic gradient descent."""

from typing import ClassVar

from optiframe.base.fields import NonNegative
from optiframe.base.ops import Array, Ops
from optiframe.rules.base import Rule, Scalars, Slot, Slots, register_rule


@register_rule("asgd")
class ASGD(Rule, frozen=True):
    """p -= eta (g + lambd p),  ax += mu (p - ax), with eta and mu from the update before:
    eta = lr / (1 + lambd lr t)^alpha,  mu = 1 / max(1, t - t0). They start at lr and 1.

    `averaged()` gives ax.
    Polyak and Juditsky 1992, "Acceleration of Stochastic Approximation by Averaging"; Bottou 2012,
    "Stochastic Gradient Descent Tricks".
    """

    default_lr: ClassVar = 1e-2
    decay_mode: ClassVar = "l2"
    carried: ClassVar = {"eta": 0.0, "mu": 1.0}
    refuses: ClassVar = {
        "moving_average": "the rule keeps an average itself, which averaged() gives"
    }

    lambd: NonNegative = 1e-4
    alpha: NonNegative = 0.75
    t0: NonNegative = 1e6

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {"ax": Slot("param")}

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        return {
            "size": -xp.where(t > 1, carried["eta"], lr),
            "share": carried["mu"],
            "lambd": self.lambd,
            "eta": lr / xp.power(1 + self.lambd * lr * t, self.alpha),
            "mu": 1 / xp.maximum(t - self.t0, 1.0),
        }

    def update(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        change = k["size"] * (g + k["lambd"] * p)
        moved = p + change
        return change, {"ax": xp.where(k["share"] < 1, xp.lerp(s["ax"], moved, k["share"]), moved)}

    def evaluation(self, xp: Ops, p: Array, s: Slots) -> Array:
        return s["ax"]
