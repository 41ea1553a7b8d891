"""The natural gradient, as TRPO takes it."""

import math
from collections.abc import Callable
from typing import ClassVar, Literal

from optiframe.base.fields import NonNegative, Period
from optiframe.rules import register_rule
from optiframe.solvers.base import Gradient, LossRule, Problem, Proposal, Vector, dot


@register_rule("natural_gradient")
class NaturalGradient(LossRule, frozen=True):
    """Conjugate gradients solve (F + damping I) x = g, where F is the Hessian of the divergence.

    c = x (F + damping I) x / 2;  p -= x sqrt(lr / c), so that lr limits the divergence.

    `damped_limit: false` has c = x F x / 2. There is no step unless c > eps lr, and eps is the
    least denominator of the iteration, as in Tensorforce 0.5. With `eps_mode: add`, as in 0.6, the
    test is c > eps sqrt(lr), and eps is added to sqrt(lr) and to every denominator.
    Schulman et al. 2015, "Trust Region Policy Optimization"; Kakade 2001, "A Natural Policy
    Gradient".

    sb3-contrib's TRPO has `cg_iterations: 15` and `line_search: {factor: 0.8}`, and starts its
    iteration from a little noise.
    """

    default_lr: ClassVar = 1e-2

    cg_iterations: Period = 10
    cg_tolerance: NonNegative = 1e-10
    """The iteration stops when the squared residual falls below this."""
    damping: NonNegative = 0.1
    damped_limit: bool = True
    eps: NonNegative = 0.0
    eps_mode: Literal["max", "add"] = "max"

    def propose(self, problem: Problem, gradient: Gradient, lr: float) -> Proposal:
        loss, g = gradient(None)
        product = problem.curvature()
        x = self._solve(problem, product, g)
        curved = product(x) + self.damping * x if self.damped_limit else product(x)
        c, adds = dot(problem, x, curved) / 2, self.eps_mode == "add"
        if not c > self.eps * (math.sqrt(lr) if adds else lr):
            size = 0.0
        elif adds and self.eps:
            size = 1 / (math.sqrt(c) / (math.sqrt(lr) + self.eps) + self.eps)
        else:
            size = math.sqrt(lr / c)
        is_finite = math.isfinite(c) and math.isfinite(dot(problem, g, g))
        return Proposal(loss, -size * x, is_finite, lr, size * dot(problem, g, x))

    def _solve(self, problem: Problem, product: Callable[[Vector], Vector], g: Vector) -> Vector:
        x, residual, direction, square = 0.0 * g, g, g, dot(problem, g, g)
        for _ in range(self.cg_iterations):
            if not (square >= self.cg_tolerance and square > 0):
                break
            curved = product(direction) + self.damping * direction
            curvature = self._guarded(dot(problem, direction, curved))
            if curvature <= 0:  # The quadratic has no minimum this way.
                break
            x, residual = x + square / curvature * direction, residual - square / curvature * curved
            before, square = square, dot(problem, residual, residual)
            direction = residual + square / self._guarded(before) * direction
        return x

    def _guarded(self, denominator: float) -> float:
        return denominator + self.eps if self.eps_mode == "add" else max(denominator, self.eps)
