"""Adan."""

from typing import ClassVar, Literal

from optiframe.base.fields import Beta, NonNegative
from optiframe.base.ops import Array, Ops
from optiframe.rules.arithmetic import beta_scalars, bias_correction, blend
from optiframe.rules.base import POSITIVE, SIGNED, Rule, Scalars, Slot, Slots, register_rule


@register_rule("adan")
class Adan(Rule, frozen=True):
    """m, d and v average g, its change e since the last update, and (g + a e)^2, by b1, b2 and b3.

    p -= lr (m/c1 + a d/c2) / (sqrt(v/c3 + eps_root) + eps),  with c = 1 - b^t

    a is b2 in the paper's code (`change_weight: beta`), and 1 - b2 in optax (`complement`).
    Xie et al. 2022, "Adan: Adaptive Nesterov Momentum Algorithm for Faster Optimizing Deep Models".
    """

    decay_mode: ClassVar = "decoupled"

    betas: tuple[Beta, Beta, Beta] = (0.98, 0.92, 0.99)
    eps: NonNegative = 1e-8
    eps_root: NonNegative = 0.0
    change_weight: Literal["beta", "complement"] = "beta"

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {"exp_avg": SIGNED, "exp_avg_diff": SIGNED, "exp_avg_sq": POSITIVE, "prev": SIGNED}

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        k = beta_scalars(xp, self.betas[:2]) | {"eps": self.eps, "eps_root": self.eps_root}
        k["b3"], k["1-b3"] = self.betas[2], xp.complement(self.betas[2])
        c1, c2, c3 = (bias_correction(xp, beta, t) for beta in self.betas)
        a = k["b2" if self.change_weight == "beta" else "1-b2"]
        k |= {"a": a, "of_moment": -lr / c1, "of_change": -lr * a / c2, "debias": 1 / c3}
        return k | {"has_prev": xp.where(t > 1, 1.0, 0.0)}

    def update(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        e = k["has_prev"] * (g - s["prev"])
        ahead = g + k["a"] * e
        m, d = blend(s["exp_avg"], g, k, "b1"), blend(s["exp_avg_diff"], e, k, "b2")
        v = blend(s["exp_avg_sq"], ahead * ahead, k, "b3")
        denominator = xp.sqrt(v * k["debias"] + k["eps_root"]) + k["eps"]
        slots = {"exp_avg": m, "exp_avg_diff": d, "exp_avg_sq": v, "prev": g}
        return (k["of_moment"] * m + k["of_change"] * d) / denominator, slots
