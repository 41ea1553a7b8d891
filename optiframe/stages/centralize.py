"""Gradient centralization."""

import math
from typing import ClassVar

from optiframe.base.ops import Array, Ops
from optiframe.params import ParamInfo
from optiframe.rules import Scalars, Slots
from optiframe.stages.units import UnitStage


class Centralize(UnitStage, frozen=True, kw_only=True):
    """g -= its mean over each output's weights, if there are several. Biases and norms are left.

    Yong et al. 2020, "Gradient Centralization: A New Optimization Technique for Deep Neural
    Networks".

    `bare_outputs` says which axis holds the outputs when no layer is known. optax's `centralize` is
    `first`, which on a flax kernel is the inputs' axis.
    """

    key: ClassVar = "centralize"
    has_shorthand: ClassVar = False

    def for_param(self, info: ParamInfo) -> UnitStage | None:
        stage, shape = super().for_param(info), info.canonical_shape
        if stage is None or info.role in ("bias", "norm"):
            return None
        size = math.prod(shape[axis] for axis in stage.axes_of_unit(len(shape)))
        return stage if size > 1 else None

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        return {}

    def gradient(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        return g - xp.mean(g, self.axes_of_unit(len(g.shape))), {}
