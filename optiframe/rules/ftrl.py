"""FTRL-Proximal."""

from typing import Annotated, ClassVar

from msgspec import Meta

from optiframe.base.fields import NonNegative
from optiframe.base.ops import Array, Ops
from optiframe.rules.base import EXACT, Rule, Scalars, Slot, Slots, register_rule

_TINY = 1e-37
"""Nearly the least float32. It replaces a v of 0, which cannot be marked by a negative sign."""


@register_rule("ftrl")
class Ftrl(Rule, frozen=True):
    """Follow the regularized leader, which recomputes p rather than stepping from it.

    q = -lr_power,  v' = v + g^2,  z += g + 2 l2_shrinkage p - (v'^q - v^q) p / lr
    p = -sign(z) max(|z| - l1, 0) / ((v'^q + beta)/lr + 2 l2)

    The equations divide by lr, so an update at rate 0 changes nothing.
    McMahan et al. 2013, "Ad Click Prediction: a View from the Trenches"; defaults from Keras.
    """

    start_options: ClassVar = ("initial_accumulator_value",)

    lr_power: Annotated[float, Meta(le=0)] = -0.5
    initial_accumulator_value: NonNegative = 0.1
    l1: NonNegative = 0.0
    l2: NonNegative = 0.0
    l2_shrinkage: NonNegative = 0.0
    beta: NonNegative = 0.0

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {"accumulator": Slot(self.initial_accumulator_value, kind="exact"), "linear": EXACT}

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        k = {"lr": lr, "per_lr": 1 / xp.where(lr > 0, lr, 1.0), "q": -self.lr_power}
        return k | {"l1": self.l1, "l2": self.l2, "shrinkage": self.l2_shrinkage, "beta": self.beta}

    def after_replacement(self, xp: Ops, p: Array, s: Slots) -> Slots:
        """Negate v, so that the next update finds the z that gives p at that update's rate."""
        return {"accumulator": -xp.maximum(xp.abs(s["accumulator"]), _TINY)}

    def update(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        old = xp.abs(s["accumulator"])
        v = old + g * g
        before, after = (xp.power(x, k["q"]) for x in (old, v))
        giving_p = -xp.sign(p) * k["l1"] - p * ((before + k["beta"]) * k["per_lr"] + 2 * k["l2"])
        z = xp.where(s["accumulator"] < 0, giving_p, s["linear"])
        z = z + g + (2 * k["shrinkage"] - (after - before) * k["per_lr"]) * p
        curvature = (after + k["beta"]) * k["per_lr"] + 2 * k["l2"]
        excess = xp.maximum(xp.abs(z) - k["l1"], 0.0)
        target = -xp.sign(z) * excess / xp.where(curvature > 0, curvature, 1.0)
        moving = k["lr"] > 0
        slots = {"accumulator": v, "linear": z}
        change = xp.where(moving, target, p) - p
        return change, {name: xp.where(moving, slots[name], s[name]) for name in slots}
