"""Adaptive gradient clipping."""

from typing import ClassVar

from msgspec.structs import replace

from optiframe.base.fields import NonNegative, Positive
from optiframe.base.ops import Array, Ops
from optiframe.params import ParamInfo
from optiframe.rules import Scalars, Slots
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

    @property
    def canonical(self) -> bool:  # type: ignore[override]
        return not self.per_tensor

    def check(self) -> None:
        if self.per_tensor and self.bare_outputs:
            raise ValueError("bare_outputs has no effect with per_tensor")

    def for_param(self, info: ParamInfo) -> UnitStage | None:
        stage = super().for_param(info)
        return replace(self, per_tensor=True) if stage and len(info.canonical_shape) < 2 else stage

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        return {"value": self.value, "eps": self.eps}

    def gradient(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        def norm(x: Array) -> Array:
            if self.per_tensor:
                return xp.norm(x)
            return xp.sqrt(xp.sum(x * x, self.axes_of_unit(len(x.shape))))

        limit = k["value"] * xp.maximum(norm(p), k["eps"])
        return g * scale_to(xp, norm(g), limit), {}
