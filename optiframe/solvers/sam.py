"""Sharpness-aware minimization."""

import math
from typing import ClassVar

from optiframe.base.fields import NonNegative
from optiframe.solvers.base import Number, Problem, Solver, Vector, dot, scaled


class Sam(Solver, frozen=True, kw_only=True):
    """The rule gets the gradient at p + rho g/|g|, with the norm over all parameters.

    Foret et al. 2021, "Sharpness-Aware Minimization for Efficiently Improving Generalization".
    """

    key: ClassVar = "sam"

    rho: NonNegative = 0.05

    def gradient_uphill(self, problem: Problem, x: Vector | None) -> tuple[Number, Vector]:
        xp, (loss, g) = problem.xp, problem.gradient(x)
        norm = xp.sqrt(dot(problem, g, g))
        uphill = scaled(xp, self.rho / xp.where(norm > 0, norm, 1.0), g)
        there, g = problem.gradient((problem.weights() if x is None else x) + uphill)
        return loss, xp.where(xp.isfinite(there), g, g * math.nan)
