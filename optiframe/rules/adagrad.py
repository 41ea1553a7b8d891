"""Adagrad."""

from typing import ClassVar, Literal

from optiframe.base.fields import NonNegative
from optiframe.base.ops import Array, Ops
from optiframe.rules.arithmetic import penalties, proximal_step
from optiframe.rules.base import Rule, Scalars, Slot, Slots, register_rule


def root(xp: Ops, square: Array, eps: Array, mode: str) -> Array:
    """sqrt(square + eps) if `mode` is "inside", else sqrt(square) + eps."""
    return xp.sqrt(square + eps) if mode == "inside" else xp.sqrt(square) + eps


@register_rule("adagrad")
class Adagrad(Rule, frozen=True):
    """v += g^2;  p -= lr g / (D (1 + lr_decay (t - 1))).

    D = sqrt(v) + eps (`eps_mode: outside`; torch) or sqrt(v + eps) (`inside`; Keras 3, optax).
    With `l1` or `l2`, the step is a `proximal_step`: Addons' ProximalAdagrad.
    Duchi, Hazan and Singer 2011, "Adaptive Subgradient Methods for Online Learning and Stochastic
    Optimization".
    """

    default_lr: ClassVar = 1e-2
    start_options: ClassVar = ("initial_accumulator_value",)

    eps: NonNegative = 1e-10
    eps_mode: Literal["outside", "inside"] = "outside"
    initial_accumulator_value: NonNegative = 0.0
    lr_decay: NonNegative = 0.0
    l1: NonNegative | None = None
    l2: NonNegative | None = None

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {"sum": Slot(self.initial_accumulator_value, kind="positive")}

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        k = {"size": -lr / (1 + self.lr_decay * (t - 1)), "eps": self.eps}
        return k | penalties(self.l1, self.l2)

    def update(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        v = s["sum"] + g * g
        denominator = root(xp, v, k["eps"], self.eps_mode)
        if self.l1 is self.l2 is None:
            return k["size"] * g / denominator, {"sum": v}
        rate = -k["size"] / xp.where(denominator > 0, denominator, 1.0)
        return proximal_step(xp, p, g, rate, k), {"sum": v}
