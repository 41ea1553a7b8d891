"""Gradient centralization."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from optiframe.base.ops import Ops
from optiframe.params import ParamInfo
from optiframe.rules import Rule, Scalars
from optiframe.stages.base import ParamUpdate, read_stage
from optiframe.stages.units import UnitStage


class Centralize(UnitStage, frozen=True, kw_only=True):
    """g -= its mean over each output's weights, if there are several. Biases and norms are left.

    Yong et al. 2020, "Gradient Centralization: A New Optimization Technique for Deep Neural
    Networks".

    `bare_outputs` says which axis holds the outputs when no layer is known. optax's `centralize` is
    `first`, which on a flax kernel is the inputs' axis.
    """

    key: ClassVar = "centralize"

    @classmethod
    def read(cls, data: Mapping[str, Any], rule: Rule) -> "Centralize | None":
        return read_stage(cls, data, has_shorthand=False, exclude=cls.selectors(data))

    def for_param(self, info: ParamInfo) -> UnitStage | None:
        has_units = info.role not in ("bias", "norm") and self._unit_size(info) > 1
        return super().for_param(info) if has_units and len(info.canonical_shape) > 1 else None

    def _unit_size(self, info: ParamInfo) -> int:
        return math.prod(info.shape[axis] for axis in self.axes_of_unit(info))

    def before_rule(self, xp: Ops, u: ParamUpdate, k: Scalars) -> None:
        u.g = u.g - xp.sum(u.g, self.axes_of_unit(u.info)) / self._unit_size(u.info)
