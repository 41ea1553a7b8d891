"""Clipping the change of the parameters."""

from typing import ClassVar, Literal

from optiframe.base.fields import Positive
from optiframe.base.ops import Array, Ops
from optiframe.rules import Scalars, Slots
from optiframe.stages.base import Stage
from optiframe.stages.clip import scale_to


class ClipUpdate(Stage, frozen=True, kw_only=True):
    """Keeps the change, with its rate and weight decay, within `value`: by the 2-norm over all
    parameters, by each tensor's 2-norm or root mean square, or in each element.

    Tensorforce's clipping step, and optax's `clip_by_block_rms`.
    """

    key: ClassVar = "clip_update"

    value: Positive
    mode: Literal["global_norm", "norm", "rms", "value"] = "global_norm"

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        return {"limit": self.value}

    def change(
        self, xp: Ops, p: Array, g: Array, change: Array, s: Slots, k: Scalars
    ) -> tuple[Array, Slots]:
        limit = k["limit"]
        if self.mode == "value":
            return xp.maximum(xp.minimum(change, limit), -limit), {}
        if self.mode == "global_norm":
            size: Array = xp.sqrt(xp.total(change * change))
        else:
            size = xp.norm(change) if self.mode == "norm" else xp.rms(change)
        return change * scale_to(xp, size, limit), {}
