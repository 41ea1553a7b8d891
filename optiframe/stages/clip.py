"""Clipping the gradient, by its norm and by its elements."""

from collections.abc import Mapping
from typing import Any, ClassVar

from optiframe.base.fields import NonNegative, Positive, invalid, join, refuse_unknown
from optiframe.base.ops import Array, Ops
from optiframe.rules import Rule, Scalars
from optiframe.schedules import Value, read_value
from optiframe.schedules.blocks import read_block
from optiframe.stages.base import ParamUpdate, Stage, Step, as_block, is_off


class ClipNorm(Stage, frozen=True, kw_only=True):
    """g *= min(1, value / (norm + eps)), by the 2-norm of all gradients or of each tensor.

    Pascanu, Mikolov and Bengio 2013, "On the difficulty of training recurrent neural networks".
    """

    key: ClassVar = "clip_norm"
    value_ranges: ClassVar = {"value": Positive}

    value: Value
    per_tensor: bool = False
    eps: NonNegative = 0.0

    @classmethod
    def read(cls, data: Mapping[str, Any], rule: Rule) -> "ClipNorm | None":
        if is_off(given := data.get(cls.key)):
            return None
        block = as_block(given)
        refuse_unknown(block, cls.__struct_fields__, cls.key, cls.key)
        where = cls.key if block is not given else join(cls.key, "value")
        return read_block(cls, block, cls.key, value=_read_limit(block.get("value"), where))

    def needs_norm(self) -> bool:
        return not self.per_tensor

    def scalars(self, step: Step) -> Scalars:
        limit: Array = self.value
        eps = self.eps
        if self.per_tensor:
            return {"clip_norm.limit": limit, "clip_norm.eps": eps}
        if step.summed > 1:  # The norm is that of the summed gradients.
            limit, eps = limit * step.summed, eps * step.summed
        return {"clip_norm.scale": scale_to(step.xp, step.norm + eps, limit)}

    def before_rule(self, xp: Ops, u: ParamUpdate, k: Scalars) -> None:
        if self.per_tensor:
            u.g = u.g * scale_to(xp, xp.norm(u.g) + k["clip_norm.eps"], k["clip_norm.limit"])
        else:
            u.g = u.g * k["clip_norm.scale"]


class ClipValue(Stage, frozen=True):
    """g = max(min(g, value), -value)"""

    key: ClassVar = "clip_value"
    value_ranges: ClassVar = {"value": Positive}

    value: Value

    @classmethod
    def read(cls, data: Mapping[str, Any], rule: Rule) -> Value | None:
        return None if is_off(data.get(cls.key)) else _read_limit(data[cls.key], cls.key)

    @classmethod
    def of(cls, attribute: Value | None) -> Stage | None:
        return None if attribute is None else cls(attribute)

    def scalars(self, step: Step) -> Scalars:
        return {"clip_value": self.value}

    def before_rule(self, xp: Ops, u: ParamUpdate, k: Scalars) -> None:
        u.g = xp.maximum(xp.minimum(u.g, k["clip_value"]), -k["clip_value"])


def scale_to(xp: Ops, norm: Array, limit: Array) -> Array:
    """The factor that brings a norm within a limit."""
    over = norm > limit
    if type(over) is bool:
        return limit / norm if over else 1.0
    return xp.where(over, limit / xp.where(over, norm, 1.0), 1.0)


def _read_limit(data: Any, path: str) -> Value:
    if not isinstance(data, bool) and data in (0, "0"):
        raise invalid(
            path,
            data,
            "a number above 0",
            " Libraries disagree on whether 0 zeroes the gradient; use null for no clipping.",
        )
    return read_value(data, Positive, path, levels=NonNegative)
