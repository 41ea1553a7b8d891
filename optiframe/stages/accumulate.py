"""Gradient accumulation."""

from collections.abc import Mapping
from typing import Any, ClassVar

from optiframe.base.fields import Period, read
from optiframe.base.ops import Array, Ops
from optiframe.rules import Rule, Scalars, Slots
from optiframe.stages.base import Stage


class Accumulate(Stage, frozen=True):
    """Update on the mean of `calls` gradients. The step adds them up in a slot of its own."""

    key: ClassVar = "accumulate"
    governs_step: ClassVar = True

    calls: int

    @classmethod
    def read(cls, data: Mapping[str, Any], rule: Rule) -> "Accumulate | None":
        calls = int(read(data.get(cls.key, 1), Period, cls.key))
        return cls(calls) if calls > 1 else None

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        return {}

    def gradient(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        return g * (1 / self.calls), {}
