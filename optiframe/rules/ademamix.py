"""AdEMAMix."""

from typing import ClassVar

from optiframe.base.fields import Beta, Count, NonNegative
from optiframe.base.ops import Array, Ops
from optiframe.rules.adam import MomentRule
from optiframe.rules.arithmetic import bias_correction, logarithm
from optiframe.rules.base import SIGNED, Scalars, Slot, Slots, register_rule


@register_rule("ademamix")
class AdEMAMix(MomentRule, frozen=True):
    """Adam with a second, slow first moment, with m, c1 and D as in `MomentRule`.

    s = beta3 s + (1 - beta3) g;  p -= lr (m/c1 + alpha s) / D

    Over their warm-ups, alpha grows linearly from 0, and beta3's half-life from that of b1.
    Pagliardini, Ablin and Grangier 2024, "The AdEMAMix Optimizer: Better, Faster, Older".
    """

    decay_mode: ClassVar = "decoupled"

    beta3: Beta = 0.9999
    alpha: NonNegative = 5.0
    alpha_warmup_steps: Count = 0
    beta3_warmup_steps: Count = 0

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return super().slots(shape) | {"exp_avg_slow": SIGNED}

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        alpha, slow_weight = self.alpha, xp.complement(self.beta3)
        if self.alpha_warmup_steps:
            alpha = alpha * xp.minimum(t / self.alpha_warmup_steps, 1.0)
        if self.beta3_warmup_steps:
            done = xp.minimum(t / self.beta3_warmup_steps, 1.0)
            life = (1 - done) / logarithm(xp, self.betas[0]) + done / logarithm(xp, self.beta3)
            slow_weight = -xp.expm1(1 / life)
        return self.moment_scalars(xp, t) | {
            "slow_weight": slow_weight,
            "of_fast": -lr / bias_correction(xp, self.betas[0], t),
            "of_slow": -lr * alpha,
        }

    def update(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        m, denominator, slots = self.moments(xp, g, s, k)
        slow = s["exp_avg_slow"] + k["slow_weight"] * (g - s["exp_avg_slow"])
        change = (k["of_fast"] * m + k["of_slow"] * slow) / denominator
        return change, slots | {"exp_avg_slow": slow}

    def check(self) -> None:
        if self.beta3_warmup_steps and not (self.betas[0] and self.beta3):
            raise ValueError("beta3_warmup_steps needs betas[0] and beta3 above 0")
