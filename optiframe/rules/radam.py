"""Rectified Adam and Ranger."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from optiframe.base.ops import Array, Ops
from optiframe.rules.adam import MomentRule, momentum_factors, momentum_step
from optiframe.rules.arithmetic import bias_correction, logarithm
from optiframe.rules.base import Scalars, Slots, register_rule


def _langevin(x: Array) -> Array:
    """coth(x) - 1/x, to float64's precision below 0.1."""
    y = x * x
    return x * (1 / 3 - y * (1 / 45 - y * (2 / 945 - y * (1 / 4725 - y * 2 / 93555))))


def _length_beyond(xp: Ops, beta: Array, t: Array, threshold: Array) -> Array:
    """r(t) - threshold, where r is the length of the simple moving average that v resembles.

    Early on r is a small difference of large numbers, so float32 could cross the threshold at
    another update. There it is computed as t + L(h) - t L(h t), with h = -log(beta) / 2.
    """
    h, correction = -0.5 * logarithm(xp, beta), bias_correction(xp, beta, t)
    late = 2 / xp.complement(beta) - 1 - 2 * t * (1 - correction) / correction - threshold
    if (is_early := h * t < 0.1) is False:
        return late
    early = (t - threshold) + (_langevin(h) - t * _langevin(xp.minimum(h * t, 0.1)))
    return xp.where(is_early, early, late)


def rectification(xp: Ops, b2: Array, t: Array, threshold: Array) -> tuple[Array, Array]:
    """A flag that is 1 if update t divides by D and else 0, and the factor on its rate."""
    excess = _length_beyond(xp, b2, t, threshold)
    rectified, r = excess > 0, xp.maximum(threshold + excess, 4.0)
    limit = xp.maximum(2 / xp.complement(b2) - 1, 4.000001)  # R <= 4 is never rectified.
    ratio = (r - 4) * (r - 2) * (limit / ((limit - 4) * (limit - 2))) / r
    return xp.where(rectified, 1.0, 0.0), xp.where(rectified, xp.sqrt(ratio), 1.0)


@register_rule("radam")
class RAdam(MomentRule, frozen=True):
    """Adam with its variance rectified, with m, c1, c2 and D as in `MomentRule`.

    R = 2/(1 - b2) - 1,  r = R - 2 t b2^t / c2,  M = m/c1
    p -= lr M                                            while r <= threshold
    p -= lr (M/D) sqrt((r-4)(r-2) R / ((R-4)(R-2) r))    afterwards

    `nesterov` (optax) uses M = b1 m / (1 - b1^(t+1)) + (1 - b1) g / c1.
    Liu et al. 2020, "On the Variance of the Adaptive Learning Rate and Beyond".
    """

    eps_mode: Literal["outside", "raw"] = "raw"
    threshold: Annotated[float, Meta(ge=4)] = 5.0
    nesterov: bool = False

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        k = self.moment_scalars(xp, t)
        k["rectified"], factor = rectification(xp, self.betas[1], t, self.threshold)
        return k | momentum_factors(xp, self.betas[0], t, -lr * factor, self.nesterov)

    def update(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        m, denominator, slots = self.moments(xp, g, s, k)
        step = momentum_step(m, g, k, self.nesterov)
        return xp.where(k["rectified"] > 0, step / denominator, step), slots


@register_rule("ranger")
class Ranger(RAdam, frozen=True):
    """radam inside lookahead.

    Wright 2019, "Ranger"; Zhang et al. 2019, "Lookahead Optimizer: k steps forward, 1 step back".
    """

    decay_mode: ClassVar = "decoupled"
    requires: ClassVar = ("lookahead",)
