"""Cautious updates."""

from typing import Annotated, ClassVar

from msgspec import Meta

from optiframe.base.ops import Array, Ops
from optiframe.rules import Scalars, Slots
from optiframe.stages.base import Stage


class Cautious(Stage, frozen=True, kw_only=True):
    """Keeps the rule's change only in the elements where it descends the gradient. The result is
    divided by the share of such elements in the tensor, or by eps if that is more.

    Liang et al. 2024, "Cautious Optimizers: Improving Training with One Line of Code".
    """

    key: ClassVar = "cautious"
    has_shorthand: ClassVar = False

    eps: Annotated[float, Meta(gt=0, le=1)] = 1e-3

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        return {"eps": self.eps}

    def change(
        self, xp: Ops, p: Array, g: Array, change: Array, s: Slots, k: Scalars
    ) -> tuple[Array, Slots]:
        descends = xp.maximum(-xp.sign(change) * xp.sign(g), 0.0)
        root = xp.rms(descends)
        return change * descends * (1 / xp.maximum(root * root, k["eps"])), {}
