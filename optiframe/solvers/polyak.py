"""Gradient descent with Polyak's step size."""

from typing import ClassVar

from optiframe.base.fields import NonNegative
from optiframe.rules import register_rule
from optiframe.solvers.base import Gradient, LossRule, Number, Problem, Proposal, dot, scaled


@register_rule("polyak_sgd")
class PolyakSGD(LossRule, frozen=True):
    """u = scaling g;  p -= u min(lr, (loss - f_min) / (|u|^2 + eps)), with one norm for the model.

    A loss below f_min gives a step that climbs, or with `stops_at_minimum`, no step.
    Loizou et al. 2021, "Stochastic Polyak Step-size for SGD".
    """

    default_lr: ClassVar = 1.0

    f_min: float = 0.0
    eps: NonNegative = 0.0
    scaling: NonNegative = 1.0
    stops_at_minimum: bool = False

    def propose(self, problem: Problem, gradient: Gradient, lr: Number) -> Proposal:
        xp, (loss, g) = problem.xp, gradient(None)
        u, gap = scaled(xp, self.scaling, g), loss - self.f_min
        gap = xp.maximum(gap, 0.0) if self.stops_at_minimum else gap
        square = dot(problem, u, u) + self.eps
        rate = xp.where(square > 0, xp.minimum(gap / xp.where(square > 0, square, 1.0), lr), 0.0)
        return Proposal(loss, scaled(xp, -rate, u))
