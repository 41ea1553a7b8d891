"""Cautious updates."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from msgspec import Meta

from optiframe.base.ops import Ops
from optiframe.rules import Rule, Scalars
from optiframe.stages.base import ParamUpdate, Stage, Step, read_stage


class Cautious(Stage, frozen=True, kw_only=True):
    """Keeps the rule's change only in the elements where it descends the gradient. The result is
    divided by the share of such elements in the tensor, or by eps if that is more.

    Liang et al. 2024, "Cautious Optimizers: Improving Training with One Line of Code".
    """

    key: ClassVar = "cautious"
    takes_rows: ClassVar = False
    edits_change: ClassVar = True

    eps: Annotated[float, Meta(gt=0, le=1)] = 1e-3

    @classmethod
    def read(cls, data: Mapping[str, Any], rule: Rule) -> "Cautious | None":
        return read_stage(cls, data, has_shorthand=False)

    def scalars(self, step: Step) -> Scalars:
        return {"cautious.eps": self.eps}

    def adjust_change(self, xp: Ops, u: ParamUpdate, k: Scalars) -> None:
        descends = xp.maximum(-xp.sign(u.change) * xp.sign(u.g), 0.0)
        root = xp.rms(descends)
        u.change = u.change * descends * (1 / xp.maximum(root * root, k["cautious.eps"]))
