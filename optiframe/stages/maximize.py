"""Climbing the gradient."""

from collections.abc import Mapping
from typing import Any, ClassVar

from optiframe.base.fields import read
from optiframe.base.ops import Array, Ops
from optiframe.rules import Rule, Scalars, Slots
from optiframe.stages.base import Stage


class Maximize(Stage, frozen=True):
    """g = -g"""

    key: ClassVar = "maximize"
    takes_rows: ClassVar = True

    @classmethod
    def read(cls, data: Mapping[str, Any], rule: Rule) -> "Maximize | None":
        return cls() if read(data.get(cls.key, False), bool, cls.key) else None

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        return {}

    def gradient(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        return -g, {}
