"""Yogi."""

from typing import ClassVar, Literal

from optiframe.base.fields import Beta, NonNegative
from optiframe.base.ops import Array, Ops
from optiframe.rules.arithmetic import (
    beta_scalars,
    bias_correction,
    blend,
    penalties,
    proximal_step,
)
from optiframe.rules.base import SIGNED, Rule, Scalars, Slot, Slots, register_rule


@register_rule("yogi")
class Yogi(Rule, frozen=True):
    """m = b1 m + (1 - b1) g,  v += (1 - b2) sign(g^2 - v) g^2;  p -= lr (m/c1) / D

    c1 and D are as in adam. `activation: tanh` puts tanh(10 x) for sign(x). With `l1` or `l2`, the
    step is a `proximal_step` at the rate lr / (c1 D).
    Zaheer et al. 2018, "Adaptive Methods for Nonconvex Optimization".
    """

    default_lr: ClassVar = 1e-2
    start_options: ClassVar = ("initial_accumulator_value",)

    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: NonNegative = 1e-3
    eps_mode: Literal["outside", "raw"] = "outside"
    initial_accumulator_value: NonNegative = 1e-6
    activation: Literal["sign", "tanh"] = "sign"
    l1: NonNegative | None = None
    l2: NonNegative | None = None

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {
            "exp_avg": SIGNED,
            "exp_avg_sq": Slot(self.initial_accumulator_value, kind="positive"),
        }

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        k = beta_scalars(xp, self.betas) | penalties(self.l1, self.l2)
        debias = k["debias"] = 1 / bias_correction(xp, self.betas[1], t)
        k["eps"] = self.eps * xp.sqrt(debias) if self.eps_mode == "raw" else self.eps
        return k | {"size": lr / bias_correction(xp, self.betas[0], t)}

    def update(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        m, square = blend(s["exp_avg"], g, k, "b1"), g * g
        gap = square - s["exp_avg_sq"]
        direction = xp.sign(gap)
        if self.activation == "tanh":
            rest = xp.exp(-20 * xp.abs(gap))
            direction = direction * (1 - rest) / (1 + rest)
        v = s["exp_avg_sq"] + k["1-b2"] * direction * square
        rate = k["size"] / (xp.sqrt(v * k["debias"]) + k["eps"])
        change = -rate * m if self.l1 is self.l2 is None else proximal_step(xp, p, m, rate, k)
        return change, {"exp_avg": m, "exp_avg_sq": v}
