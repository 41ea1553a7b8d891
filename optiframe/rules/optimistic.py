"""The optimistic rules, for games."""

from optiframe.base.fields import NonNegative
from optiframe.base.ops import Array, Ops
from optiframe.rules.adam import MomentRule, momentum_factors, momentum_step
from optiframe.rules.base import SIGNED, Rule, Scalars, Slot, Slots, register_rule


def _scalars(xp: Ops, t: Array, lr: Array, alpha: Array, beta: Array) -> Scalars:
    of_last = lr * xp.where(t > 1, beta, 0.0)
    return {"of_this": -lr * alpha - of_last, "of_last": of_last}


def _descend(u: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
    return k["of_this"] * u + k["of_last"] * s["prev"], {"prev": u}


@register_rule("optimistic_sgd")
class OptimisticSGD(Rule, frozen=True):
    """p -= lr (alpha g + beta (g - the last update's g)), without the second term at first.

    Mokhtari, Ozdaglar and Pattathil 2019, "A Unified Analysis of Extra-gradient and Optimistic
    Gradient Methods for Saddle Point Problems".
    """

    alpha: NonNegative = 1.0
    beta: NonNegative = 1.0

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {"prev": SIGNED}

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        return _scalars(xp, t, lr, self.alpha, self.beta)

    def update(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        return _descend(g, s, k)


@register_rule("optimistic_adam")
class OptimisticAdam(MomentRule, frozen=True):
    """optimistic_sgd on adam's (m/c1) / D in place of g. `nesterov` works as in radam.

    Daskalakis et al. 2018, "Training GANs with Optimism".
    """

    alpha: NonNegative = 1.0
    beta: NonNegative = 1.0
    nesterov: bool = False

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return super().slots(shape) | {"prev": SIGNED}

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        k = self.moment_scalars(xp, t) | momentum_factors(xp, self.betas[0], t, 1.0, self.nesterov)
        return k | _scalars(xp, t, lr, self.alpha, self.beta)

    def update(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        m, denominator, moments = self.moments(xp, g, s, k)
        change, slots = _descend(momentum_step(m, g, k, self.nesterov) / denominator, s, k)
        return change, moments | slots
