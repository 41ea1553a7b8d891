"""Sharpness-aware minimization."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from optiframe.base.fields import NonNegative
from optiframe.rules import Rule
from optiframe.solvers.base import Number, Problem, Solver, Vector, dot, scaled
from optiframe.stages.base import read_stage


class Sam(Solver, frozen=True, kw_only=True):
    """The rule gets the gradient at p + rho g/|g|, with the norm over all parameters.

    Foret et al. 2021, "Sharpness-Aware Minimization for Efficiently Improving Generalization".
    """

    key: ClassVar = "sam"

    rho: NonNegative = 0.05

    @classmethod
    def read(cls, data: Mapping[str, Any], rule: Rule) -> "Sam | None":
        return read_stage(cls, data)

    def gradient(self, problem: Problem, x: Vector | None) -> tuple[Number, Vector]:
        xp, (loss, g) = problem.xp, problem.gradient(x)
        norm = xp.sqrt(dot(problem, g, g))
        uphill = scaled(xp, self.rho / xp.where(norm > 0, norm, 1.0), g)
        there, g = problem.gradient((problem.weights() if x is None else x) + uphill)
        return loss, xp.where(xp.isfinite(there), g, g * math.nan)
