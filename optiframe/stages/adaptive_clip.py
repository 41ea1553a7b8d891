"""Adaptive gradient clipping."""

from collections.abc import Hashable, Mapping
from typing import Any, ClassVar

from msgspec.structs import replace

from optiframe.base.fields import NonNegative, Positive
from optiframe.base.ops import Array, Ops
from optiframe.params import ParamInfo
from optiframe.rules import Rule, Scalars
from optiframe.stages.base import ParamUpdate, Step, read_stage
from optiframe.stages.clip import scale_to
from optiframe.stages.units import UnitStage


class AdaptiveClip(UnitStage, frozen=True, kw_only=True):
    """g *= min(1, value max(|p|, eps) / |g|), with norms over the weights of each output.

    For a vector, and with `per_tensor`, the norms are over the whole tensor.
    Brock et al. 2021, "High-Performance Large-Scale Image Recognition Without Normalization".

    `bare_outputs` says which axis holds the outputs when no layer is known. optax's
    `adaptive_grad_clip` is `last`, except on arrays of three axes or with an axis of length 1.
    """

    key: ClassVar = "adaptive_clip"

    value: Positive = 0.01
    eps: NonNegative = 1e-3
    per_tensor: bool = False

    @classmethod
    def read(cls, data: Mapping[str, Any], rule: Rule) -> "AdaptiveClip | None":
        return read_stage(cls, data, exclude=cls.selectors(data))

    def check(self) -> None:
        if self.per_tensor and self.bare_outputs:
            raise ValueError("bare_outputs has no effect with per_tensor")

    def for_param(self, info: ParamInfo) -> UnitStage | None:
        stage = super().for_param(info)
        return replace(self, per_tensor=True) if stage and len(info.canonical_shape) < 2 else stage

    def layout_key(self, info: ParamInfo) -> Hashable:
        return () if self.per_tensor else super().layout_key(info)

    def scalars(self, step: Step) -> Scalars:
        return {"adaptive_clip": self.value, "adaptive_clip.eps": self.eps}

    def before_rule(self, xp: Ops, u: ParamUpdate, k: Scalars) -> None:
        def norm(x: Array) -> Array:
            if self.per_tensor:
                return xp.norm(x)
            return xp.sqrt(xp.sum(x * x, self.axes_of_unit(u.info)))

        limit = k["adaptive_clip"] * xp.maximum(norm(u.p), k["adaptive_clip.eps"])
        u.g = u.g * scale_to(xp, norm(u.g), limit)
