"""AdaBelief."""

from typing import Annotated, ClassVar

from msgspec import Meta

from optiframe.base.fields import Beta, NonNegative
from optiframe.base.ops import Array, Ops
from optiframe.rules.adam import momentum_factors, momentum_step
from optiframe.rules.arithmetic import beta_scalars, bias_correction, blend
from optiframe.rules.base import POSITIVE, SIGNED, Rule, Scalars, Slot, Slots, register_rule
from optiframe.rules.radam import rectification


@register_rule("adabelief")
class AdaBelief(Rule, frozen=True):
    """m = b1 m + (1 - b1) g,  v = b2 v + (1 - b2) (g - m)^2 + eps_root
    p -= lr (m/c1) / (sqrt(v/c2) + eps),  with c = 1 - b^t

    `amsgrad` uses the running maximum of v. `nesterov` works as in radam, and a `threshold` turns
    on radam's rectification.
    Zhuang et al. 2020, "AdaBelief Optimizer: Adapting Stepsizes by the Belief in Observed
    Gradients".
    """

    decay_mode: ClassVar = "decoupled"

    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: NonNegative = 1e-16
    eps_root: NonNegative = 1e-16
    amsgrad: bool = False
    nesterov: bool = False
    threshold: Annotated[float, Meta(ge=4)] | None = None

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        maximum = {"max_exp_avg_var": POSITIVE} if self.amsgrad else {}
        return {"exp_avg": SIGNED, "exp_avg_var": POSITIVE, **maximum}

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        k = beta_scalars(xp, self.betas) | {"eps": self.eps, "eps_root": self.eps_root}
        k["debias"] = 1 / bias_correction(xp, self.betas[1], t)
        if self.threshold is not None:
            k["rectified"], factor = rectification(xp, self.betas[1], t, self.threshold)
            lr = lr * factor
        return k | momentum_factors(xp, self.betas[0], t, -lr, self.nesterov)

    def update(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        m = blend(s["exp_avg"], g, k, "b1")
        error = g - m
        v = blend(s["exp_avg_var"], error * error, k, "b2") + k["eps_root"]
        slots = {"exp_avg": m, "exp_avg_var": v}
        if self.amsgrad:
            v = slots["max_exp_avg_var"] = xp.maximum(s["max_exp_avg_var"], v)
        step = momentum_step(m, g, k, self.nesterov)
        scaled = step / (xp.sqrt(v * k["debias"]) + k["eps"])
        return xp.where(self.threshold is None or k["rectified"] > 0, scaled, step), slots
