"""Gradient accumulation."""

from collections.abc import Mapping
from typing import Any, ClassVar

from optiframe.base.fields import Period, read
from optiframe.base.ops import Ops
from optiframe.rules import Rule, Scalars, Slot
from optiframe.stages.base import ParamUpdate, Stage


class Accumulate(Stage, frozen=True):
    """Update on the mean of `calls` gradients. The step adds them up in the slot."""

    key: ClassVar = "accumulate"
    takes_rows: ClassVar = False

    calls: int

    @classmethod
    def read(cls, data: Mapping[str, Any], rule: Rule) -> int:
        return int(read(data.get(cls.key, 1), Period, cls.key))

    @classmethod
    def of(cls, attribute: int) -> Stage | None:
        return cls(attribute) if attribute > 1 else None

    def slots(self) -> dict[str, Slot]:
        return {"accumulated": Slot()}

    def before_rule(self, xp: Ops, u: ParamUpdate, k: Scalars) -> None:
        u.g = u.g * (1 / self.calls)
