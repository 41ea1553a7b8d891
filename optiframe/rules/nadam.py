"""Nadam."""

from typing import ClassVar

from optiframe.base.fields import NonNegative
from optiframe.base.ops import Array, Ops
from optiframe.rules.adam import MomentRule
from optiframe.rules.base import Scalars, Slots, register_rule


@register_rule("nadam")
class NAdam(MomentRule, frozen=True):
    """Adam with Nesterov momentum, with m and D as in `MomentRule`.

    mu(t) = b1 (1 - 0.96^(momentum_decay t) / 2),  P(t) = mu(1) ... mu(t)
    p -= lr (mu(t+1) m / (1 - P(t+1)) + (1 - mu(t)) g / (1 - P(t))) / D

    `momentum_decay` is 0.004 in torch and 1 in Keras 3; optax has `constant_momentum`, mu = b1.
    Dozat 2016, "Incorporating Nesterov Momentum into Adam".
    """

    default_lr: ClassVar = 2e-3
    carried: ClassVar = {"mu_product": 1.0}

    momentum_decay: NonNegative = 4e-3
    constant_momentum: bool = False

    def _mu(self, xp: Ops, t: Array) -> Array:
        if self.constant_momentum:
            return self.betas[0]
        return self.betas[0] * (1 - 0.5 * xp.power(0.96, self.momentum_decay * t))

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        mu, next_mu = self._mu(xp, t), self._mu(xp, t + 1)
        product = carried["mu_product"] * mu
        return self.moment_scalars(xp, t) | {
            "mu_product": product,
            "of_moment": -lr * next_mu / (1 - product * next_mu),
            "of_gradient": -lr * (1 - mu) / (1 - product),
        }

    def update(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        m, denominator, slots = self.moments(xp, g, s, k)
        return (k["of_moment"] * m + k["of_gradient"] * g) / denominator, slots

    def check(self) -> None:
        if self.constant_momentum and self.momentum_decay != 4e-3:
            raise ValueError("momentum_decay has no effect with constant_momentum")
