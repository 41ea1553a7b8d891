"""Prodigy."""

from typing import ClassVar

from optiframe.base.fields import Beta, NonNegative, Positive
from optiframe.base.ops import Array, Ops
from optiframe.rules.arithmetic import (
    CAUTIOUS_DECAY,
    beta_scalars,
    bias_correction,
    blend,
    unless_growing,
)
from optiframe.rules.base import (
    ESTIMATED,
    POSITIVE,
    SIGNED,
    EstimatingRule,
    Scalars,
    Slot,
    Slots,
    register_rule,
)


@register_rule("prodigy")
class Prodigy(EstimatingRule, frozen=True):
    """Adam with a rate of lr d, where d estimates the distance from the start p0 to the solution.

    h = lr d,  m = b1 m + (1 - b1) d g,  v = b2 v + (1 - b2) (d g)^2
    s = b3 s + h (d/d0) g,  r = b3 r + h (d/d0) <g, p0 - p>, over all parameters
    d = max(d, d_coef r / |s|_1);  p -= h (m / (sqrt(v) + d eps) + weight_decay p)

    b3 is `beta3`, or sqrt(b2). `bias_correction` scales h by sqrt(c2)/c1, with c = 1 - b^t.
    `safeguard_warmup` puts d for h in s. The slots hold m/d0 and v/d0^2, to fit float32's range.
    Mishchenko and Defazio 2024, "Prodigy: An Expeditiously Adaptive Parameter-Free Learner".
    """

    default_lr: ClassVar = 1.0
    decay_mode: ClassVar = "decoupled"
    own_decay: ClassVar = "decoupled"
    masks_own_decay: ClassVar = True
    shared_options: ClassVar = ("d0", "d_coef")
    running_sums: ClassVar = ("d_numerator",)

    betas: tuple[Beta, Beta] = (0.9, 0.999)
    beta3: Beta | None = None
    eps: NonNegative = 1e-8
    d0: Positive = 1e-6
    d_coef: Positive = 1.0
    bias_correction: bool = False
    safeguard_warmup: bool = False

    def estimates(self) -> dict[str, float]:
        return {"d_growth": 1.0, "d_numerator": 0.0}

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {"exp_avg": SIGNED, "exp_avg_sq": POSITIVE, "s": SIGNED, "p0": Slot("param")}

    def _beta3(self, xp: Ops) -> Array:
        return xp.sqrt(self.betas[1]) if self.beta3 is None else self.beta3

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        growth = carried["d_growth"]
        d = growth * self.d0
        h = lr * d
        if self.bias_correction:
            c1, c2 = (bias_correction(xp, beta, t) for beta in self.betas)
            h = h * xp.sqrt(c2) / c1
        k = beta_scalars(xp, self.betas) | {"b3": self._beta3(xp), "eps": self.eps}
        return k | {
            "h": h,
            "growth": growth,
            "into_s": growth * (d if self.safeguard_warmup else h),
        }

    def totals(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> Scalars:
        return {
            "progress": xp.sum(k["h"] * k["growth"] * g * (s["p0"] - p)),
            "size": xp.sum(xp.abs(_next_s(g, s, k))),
        }

    def estimate(self, xp: Ops, old: Scalars, totals: Scalars) -> Scalars:
        r, size = self._beta3(xp) * old["d_numerator"] + totals["progress"], totals["size"]
        growth = xp.where(size > 0, self.d_coef / self.d0 * r / xp.where(size > 0, size, 1.0), 0.0)
        r = xp.where(size > 0, r, old["d_numerator"])  # None of its parameters has had a gradient.
        return {"d_growth": xp.maximum(old["d_growth"], growth), "d_numerator": r}

    def update(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        scaled = k["growth"] * g
        m = blend(s["exp_avg"], scaled, k, "b1")
        v = blend(s["exp_avg_sq"], scaled * scaled, k, "b2")
        decaying = unless_growing(xp, p, -m, p) if CAUTIOUS_DECAY in k else p
        u = m / (xp.sqrt(v) + k[ESTIMATED + "d_growth"] * k["eps"]) + k["weight_decay"] * decaying
        return -k["h"] * u, {"exp_avg": m, "exp_avg_sq": v, "s": _next_s(g, s, k), "p0": s["p0"]}


def _next_s(g: Array, s: Slots, k: Scalars) -> Array:
    return k["b3"] * s["s"] + k["into_s"] * g
