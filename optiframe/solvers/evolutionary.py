"""Random search, which needs no gradient."""

from typing import ClassVar

import numpy as np

from optiframe.base.fields import Count, Period
from optiframe.params.places import PLACES
from optiframe.rules import register_rule
from optiframe.schedules import noise
from optiframe.solvers.base import Gradient, LossRule, Number, Problem, Proposal, scaled


@register_rule("evolutionary")
class Evolutionary(LossRule, frozen=True):
    """p += the mean, over `samples` standard normal z, of lr z sign(loss(p) - loss(p + lr z)).

    Tensorforce's evolutionary optimizer. z is a hash of the seed, the count and the element.
    """

    default_lr: ClassVar = 1e-2
    refuses: ClassVar = {"sam": "it takes no gradient"}

    samples: Period = 1
    seed: Count = 0

    def propose(self, problem: Problem, gradient: Gradient, lr: Number) -> Proposal:
        xp, x, loss = problem.xp, problem.weights(), problem.loss(None)
        places, calls = xp.convert(np.arange(x.shape[0]) % PLACES, x), problem.calls()
        total, is_finite = 0.0, True
        for sample in range(self.samples):
            keys = noise.keys(xp, calls, self.seed * self.samples + sample)
            jump = scaled(xp, lr, noise.normals(xp, places, [xp.cast(key, x) for key in keys]))
            there = problem.loss(x + jump)
            total = total + scaled(xp, xp.sign(loss - there), jump)
            is_finite = xp.both(is_finite, xp.isfinite(there))
        return Proposal(loss, total / self.samples, is_finite)
