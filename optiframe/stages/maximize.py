"""Climbing the gradient."""

from collections.abc import Mapping
from typing import Any, ClassVar

from optiframe.base.fields import read
from optiframe.base.ops import Ops
from optiframe.rules import Rule, Scalars
from optiframe.stages.base import ParamUpdate, Stage


class Maximize(Stage, frozen=True):
    """g = -g"""

    key: ClassVar = "maximize"

    @classmethod
    def read(cls, data: Mapping[str, Any], rule: Rule) -> bool:
        return bool(read(data.get(cls.key, False), bool, cls.key))

    @classmethod
    def of(cls, attribute: bool) -> Stage | None:
        return cls() if attribute else None

    def before_rule(self, xp: Ops, u: ParamUpdate, k: Scalars) -> None:
        u.g = -u.g
