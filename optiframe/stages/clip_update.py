"""Clipping the change of the parameters."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from optiframe.base.fields import Positive
from optiframe.base.ops import Array, Ops
from optiframe.rules import Rule, Scalars
from optiframe.stages.base import ParamUpdate, Stage, Step, read_stage
from optiframe.stages.clip import scale_to


class ClipUpdate(Stage, frozen=True, kw_only=True):
    """Keeps the change, with its rate and weight decay, within `value`: by the 2-norm over all
    parameters, by each tensor's 2-norm or root mean square, or in each element.

    Tensorforce's clipping step, and optax's `clip_by_block_rms`.
    """

    key: ClassVar = "clip_update"
    takes_rows: ClassVar = False
    edits_change: ClassVar = True

    value: Positive
    mode: Literal["global_norm", "norm", "rms", "value"] = "global_norm"

    @classmethod
    def read(cls, data: Mapping[str, Any], rule: Rule) -> "ClipUpdate | None":
        return read_stage(cls, data)

    def scalars(self, step: Step) -> Scalars:
        return {"clip_update": self.value}

    def adjust_change(self, xp: Ops, u: ParamUpdate, k: Scalars) -> None:
        limit = k["clip_update"]
        if self.mode == "value":
            u.change = xp.maximum(xp.minimum(u.change, limit), -limit)
            return
        if self.mode == "global_norm":
            size: Array = xp.sqrt(xp.total(u.change * u.change))
        else:
            size = xp.norm(u.change) if self.mode == "norm" else xp.rms(u.change)
        u.change = u.change * scale_to(xp, size, limit)
