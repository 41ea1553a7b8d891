"""Adamax."""

from typing import ClassVar, Literal

from optiframe.base.fields import Beta, NonNegative
from optiframe.base.ops import Array, Ops
from optiframe.rules.arithmetic import beta_scalars, bias_correction, blend
from optiframe.rules.base import POSITIVE, SIGNED, Rule, Scalars, Slot, Slots, register_rule


@register_rule("adamax")
class Adamax(Rule, frozen=True):
    """Adam with the infinity norm: m = b1 m + (1 - b1) g;  p -= lr m / ((1 - b1^t) D).

    u = max(b2 u, |g| + eps),  D = u        (`eps_mode: inside`; torch, optax)
    u = max(b2 u, |g|),        D = u + eps  (`eps_mode: outside`; Keras)

    Kingma and Ba 2015, "Adam: A Method for Stochastic Optimization", section 7.1.
    """

    default_lr: ClassVar = 2e-3

    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: NonNegative = 1e-8
    eps_mode: Literal["inside", "outside"] = "inside"

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {"exp_avg": SIGNED, "exp_inf": POSITIVE}

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        size = -lr / bias_correction(xp, self.betas[0], t)
        return beta_scalars(xp, self.betas) | {"size": size, "eps": self.eps}

    def update(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        inside = self.eps_mode == "inside"
        m = blend(s["exp_avg"], g, k, "b1")
        u = xp.maximum(k["b2"] * s["exp_inf"], xp.abs(g) + k["eps"] if inside else xp.abs(g))
        return k["size"] * m / (u if inside else u + k["eps"]), {"exp_avg": m, "exp_inf": u}
