"""NovoGrad."""

from typing import ClassVar

from optiframe.base.fields import Beta, NonNegative
from optiframe.base.ops import Array, Ops
from optiframe.rules.arithmetic import beta_scalars, blend
from optiframe.rules.base import SIGNED, Rule, Scalars, Slot, Slots, register_rule


@register_rule("novograd")
class NovoGrad(Rule, frozen=True):
    """v = b2 v + (1 - b2) |g|^2 for each tensor, starting at the first |g|^2
    u = g / (sqrt(v + eps_root) + eps) + weight_decay p,  B = b1 B + u;  p -= lr B

    `grad_averaging` scales each u but the first by 1 - b1. `amsgrad` uses the running maximum of
    v, and `lr_in_momentum` works as in sgd.
    Ginsburg et al. 2019, "Stochastic Gradient Methods with Layer-wise Adaptive Moments for
    Training of Deep Networks".
    """

    decay_mode: ClassVar = "in_momentum"
    own_decay: ClassVar = "in_momentum"

    betas: tuple[Beta, Beta] = (0.9, 0.25)
    eps: NonNegative = 1e-6
    eps_root: NonNegative = 0.0
    grad_averaging: bool = False
    amsgrad: bool = False
    lr_in_momentum: bool = False

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        maximum = {"max_square_avg": Slot(shape=())} if self.amsgrad else {}
        return {"momentum_buffer": SIGNED, "square_avg": Slot(shape=()), **maximum}

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        k = beta_scalars(xp, self.betas) | {"eps": self.eps, "eps_root": self.eps_root}
        k["b2"], k["1-b2"] = xp.where(t > 1, k["b2"], 0.0), xp.where(t > 1, k["1-b2"], 1.0)
        gain = xp.where(t > 1, k["1-b1"], 1.0) if self.grad_averaging else 1.0
        if self.lr_in_momentum:
            return k | {"gain": lr * gain, "size": -1.0}
        return k | {"gain": gain, "size": -lr}

    def update(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        v = blend(s["square_avg"], xp.sum_squares(g), k, "b2")
        slots = {"square_avg": v}
        if self.amsgrad:
            v = slots["max_square_avg"] = xp.maximum(s["max_square_avg"], v)
        u = g * (1 / (xp.sqrt(v + k["eps_root"]) + k["eps"])) + k["weight_decay"] * p
        buffer = k["b1"] * s["momentum_buffer"] + k["gain"] * u
        return k["size"] * buffer, {"momentum_buffer": buffer, **slots}
