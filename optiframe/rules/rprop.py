"""Resilient backpropagation."""

from typing import Annotated, ClassVar

from msgspec import Meta

from optiframe.base.fields import NonNegative
from optiframe.base.ops import Array, Ops
from optiframe.rules.base import SIGNED, UNSET, Rule, Scalars, Slot, Slots, register_rule


@register_rule("rprop")
class Rprop(Rule, frozen=True):
    """p -= h sign(g), with a step h for each element, which starts at lr.

    Where g keeps its sign, h grows by etas[1]. Where the sign flips, h shrinks by etas[0] and g
    counts as 0. h stays within `step_sizes`. `delayed` (optax) makes each move one update later,
    unless the sign has flipped by then, and leaves a first h as it is.
    While lr is 0, nothing moves.
    Riedmiller and Braun 1993, "A Direct Adaptive Method for Faster Backpropagation Learning".
    """

    default_lr: ClassVar = 1e-2

    etas: tuple[Annotated[float, Meta(gt=0, lt=1)], Annotated[float, Meta(gt=1)]] = (0.5, 1.2)
    step_sizes: tuple[NonNegative, NonNegative] = (1e-6, 50.0)
    delayed: bool = False

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {"prev": SIGNED, "step_size": Slot(UNSET, kind="positive")}

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        (down, up), (low, high) = self.etas, self.step_sizes
        return {"lr": lr, "down": down, "up": up, "low": low, "high": high}

    def update(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        change, new = self._moved(xp, g, s, k)
        moves = k["lr"] > 0
        return xp.where(moves, change, 0.0), {x: xp.where(moves, new[x], s[x]) for x in new}

    def _moved(self, xp: Ops, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        old = xp.where(s["step_size"] < 0, k["lr"], s["step_size"])
        agreement = g * s["prev"]
        flips = agreement < 0
        size = xp.where(flips, old * k["down"], xp.where(agreement > 0, old * k["up"], old))
        size = xp.minimum(xp.maximum(size, k["low"]), k["high"])
        g = xp.where(flips, 0.0, g)
        if not self.delayed:
            return -size * xp.sign(g), {"prev": g, "step_size": size}
        size = xp.where(xp.abs(agreement) > 0, size, old)
        return xp.where(flips, 0.0, -s["prev"]), {"prev": size * xp.sign(g), "step_size": size}

    def check(self) -> None:
        if self.step_sizes[0] > self.step_sizes[1]:
            raise ValueError("step_sizes are the least and the greatest, in that order")
