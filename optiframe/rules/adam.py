"""Adam, and the rules that differ from it only in the chain."""

from typing import ClassVar, Literal

from optiframe.base.fields import Beta, NonNegative
from optiframe.base.ops import Array, Ops, known_zero
from optiframe.rules.arithmetic import beta_scalars, bias_correction, blend
from optiframe.rules.base import POSITIVE, SIGNED, Rule, Scalars, Slot, Slots, register_rule


class MomentRule(Rule, frozen=True):
    """The two moments and the denominator D that the Adam family shares.

    m = b1 m + (1 - b1) g,  v = b2 v + (1 - b2) g^2,  c1 = 1 - b1^t,  c2 = 1 - b2^t
    D = sqrt(v/c2 + eps_root) + eps           (`eps_mode: outside`; torch, optax)
    D = sqrt(v/c2 + eps_root) + eps/sqrt(c2)  (`eps_mode: raw`; Keras)

    `amsgrad` (Reddi et al. 2018) uses the running maximum of v (`amsgrad_mode: raw`; torch,
    Keras) or of v/c2 (`corrected`; optax).
    """

    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: NonNegative = 1e-8
    eps_mode: Literal["outside", "raw"] = "outside"
    eps_root: NonNegative = 0.0
    amsgrad: bool = False
    amsgrad_mode: Literal["raw", "corrected"] = "raw"

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        maximum = {"max_exp_avg_sq": POSITIVE} if self.amsgrad else {}
        return {"exp_avg": SIGNED, "exp_avg_sq": POSITIVE, **maximum}

    def moment_scalars(self, xp: Ops, t: Array) -> Scalars:
        k = beta_scalars(xp, self.betas)
        debias = k["debias"] = 1 / bias_correction(xp, self.betas[1], t)
        k["eps"] = self.eps * xp.sqrt(debias) if self.eps_mode == "raw" else self.eps
        k["eps_root"] = self.eps_root
        return k

    def moments(self, xp: Ops, g: Array, s: Slots, k: Scalars) -> tuple[Array, Array, Slots]:
        """m, D and the new slots."""
        m = blend(s["exp_avg"], g, k, "b1")
        v = blend(s["exp_avg_sq"], g * g, k, "b2")
        slots = {"exp_avg": m, "exp_avg_sq": v}
        if not self.amsgrad:
            square = v * k["debias"]
        elif self.amsgrad_mode == "raw":
            slots["max_exp_avg_sq"] = xp.maximum(s["max_exp_avg_sq"], v)
            square = slots["max_exp_avg_sq"] * k["debias"]
        else:
            square = slots["max_exp_avg_sq"] = xp.maximum(s["max_exp_avg_sq"], v * k["debias"])
        if not known_zero(k["eps_root"]):
            square = square + k["eps_root"]
        return m, xp.sqrt(square) + k["eps"], slots


def momentum_factors(xp: Ops, b1: Array, t: Array, size: Array, nesterov: bool) -> Scalars:
    """The scalars with which `momentum_step` gives size M.

    M = m/c1, or with `nesterov`, M = b1 m / (1 - b1^(t+1)) + (1 - b1) g / c1.
    """
    of_moment = size / bias_correction(xp, b1, t)
    if not nesterov:
        return {"of_moment": of_moment}
    ahead = size * b1 / bias_correction(xp, b1, t + 1)
    return {"of_moment": ahead, "of_gradient": xp.complement(b1) * of_moment}


def momentum_step(m: Array, g: Array, k: Scalars, nesterov: bool) -> Array:
    step = k["of_moment"] * m
    return step + k["of_gradient"] * g if nesterov else step


@register_rule("adam")
class Adam(MomentRule, frozen=True):
    """p -= lr (m/c1) / D, with m, c1 and D as in `MomentRule`.

    Kingma and Ba 2015, "Adam: A Method for Stochastic Optimization".
    """

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        k = self.moment_scalars(xp, t)
        k["size"] = -lr / bias_correction(xp, self.betas[0], t)
        return k

    def update(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        m, denominator, slots = self.moments(xp, g, s, k)
        return k["size"] * m / denominator, slots


@register_rule("adamw")
class AdamW(Adam, frozen=True):
    """adam after decoupled decay, p *= 1 - lr weight_decay.

    Loshchilov and Hutter 2019, "Decoupled Weight Decay Regularization".
    """

    decay_mode: ClassVar = "decoupled"
    default_decay: ClassVar = 1e-2


@register_rule("lazyadam")
class LazyAdam(Adam, frozen=True):
    """adam in which p, m and v change only in the rows that have a gradient; all share t.

    The rule of torch's SparseAdam and of TensorFlow Addons' LazyAdam.
    """

    lazy: ClassVar = True

    eps_mode: Literal["outside", "raw"] = "raw"
