"""LaProp."""

from typing import ClassVar

from optiframe.base.fields import Beta, NonNegative
from optiframe.base.ops import Array, Ops
from optiframe.rules.arithmetic import beta_scalars, bias_correction, blend
from optiframe.rules.base import POSITIVE, SIGNED, Rule, Scalars, Slot, Slots, register_rule


@register_rule("laprop")
class LaProp(Rule, frozen=True):
    """Momentum over the normalized gradient, where Adam normalizes the momentum.

    v = b2 v + (1 - b2) g^2,  u = g / (sqrt(v/c2) + eps),  c1 = 1 - b1^t,  c2 = 1 - b2^t
    m = b1 m + (1 - b1) u;  p -= lr m/c1                              (DreamerV3, HeavyBall)
    m = b1 m + (1 - b1) lr u;  r = b1 r + (1 - b1) lr;  p -= lr m/r   (`lr_in_momentum`; timm)

    The two are equal at a constant rate. The default numbers are timm's. The decay comes before the
    step, as in DreamerV3 and HeavyBall; timm's comes after it, and so shrinks the step too.
    Ziyin et al. 2020, "LaProp: Separating Momentum and Adaptivity in Adam".
    """

    default_lr: ClassVar = 4e-4
    decay_mode: ClassVar = "decoupled"
    carried: ClassVar = {"exp_avg_lr": 0.0}

    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: NonNegative = 1e-15
    lr_in_momentum: bool = False

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {"exp_avg": SIGNED, "exp_avg_sq": POSITIVE}

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        b1, b2 = self.betas
        k = beta_scalars(xp, self.betas) | {"debias": 1 / bias_correction(xp, b2, t)}
        r = blend(carried["exp_avg_lr"], lr, k, "b1")
        if self.lr_in_momentum:  # A warm-up from 0 starts with r = 0.
            weight, size = k["1-b1"] * lr, -lr / xp.where(r > 0, r, 1.0)
        else:
            weight, size = k["1-b1"], -lr / bias_correction(xp, b1, t)
        return k | {"eps": self.eps, "weight": weight, "size": size, "exp_avg_lr": r}

    def update(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        v = blend(s["exp_avg_sq"], g * g, k, "b2")
        m = k["b1"] * s["exp_avg"] + k["weight"] * (g / (xp.sqrt(v * k["debias"]) + k["eps"]))
        return k["size"] * m, {"exp_avg": m, "exp_avg_sq": v}
