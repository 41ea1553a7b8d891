"""Clipping the gradient, by its norm and by its elements."""

from collections.abc import Mapping
from typing import Any, ClassVar

from optiframe.base.fields import NonNegative, Positive, invalid, join, refuse_unknown
from optiframe.base.ops import Array, Ops
from optiframe.rules import Rule, Scalars, Slots
from optiframe.schedules import Value, read_value
from optiframe.schedules.blocks import read_block
from optiframe.stages.base import Stage, Step, as_block, is_off


class _Clip(Stage, frozen=True):
    takes_rows: ClassVar = True
    value_ranges: ClassVar = {"value": Positive}

    @classmethod
    def read(cls, data: Mapping[str, Any], rule: Rule) -> Stage | None:
        if is_off(given := data.get(cls.key)):
            return None
        block = as_block(given)
        refuse_unknown(block, cls.__struct_fields__, cls.key, cls.key)
        where = cls.key if block is not given else join(cls.key, "value")
        return read_block(cls, block, cls.key, value=_read_limit(block.get("value"), where))


class ClipNorm(_Clip, frozen=True, kw_only=True):
    """g *= min(1, value / (norm + eps)), by the 2-norm of all gradients or of each tensor.

    Pascanu, Mikolov and Bengio 2013, "On the difficulty of training recurrent neural networks".
    """

    key: ClassVar = "clip_norm"

    value: Value
    per_tensor: bool = False
    eps: NonNegative = 0.0

    def needs_norm(self) -> bool:
        return not self.per_tensor

    def step_scalars(self, step: Step) -> Scalars:
        """Where the step has taken the norm already, that spares a pass for `xp.total`."""
        limit: Array = self.value
        eps = self.eps
        if self.per_tensor or (norm := step.norm_for(self)) is None:
            return {f"{self.key}.limit": limit, f"{self.key}.eps": eps}
        if step.summed > 1:  # The norm is that of the summed gradients.
            limit, eps = limit * step.summed, eps * step.summed
        return {f"{self.key}.scale": scale_to(step.xp, norm + eps, limit)}

    def gradient(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        if "scale" in k:
            return g * k["scale"], {}
        norm = xp.norm(g) if self.per_tensor else xp.sqrt(xp.total(g * g))
        return g * scale_to(xp, norm + k["eps"], k["limit"]), {}


class ClipValue(_Clip, frozen=True):
    """g = max(min(g, value), -value)"""

    key: ClassVar = "clip_value"

    value: Value

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        return {"limit": self.value}

    def gradient(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        return xp.maximum(xp.minimum(g, k["limit"]), -k["limit"]), {}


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
