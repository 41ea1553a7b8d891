"""RMSprop."""

from typing import ClassVar, Literal

from optiframe.base.fields import Beta, NonNegative
from optiframe.base.ops import Array, Ops
from optiframe.rules.adagrad import root
from optiframe.rules.arithmetic import bias_correction, blend
from optiframe.rules.base import EXACT, Scalars, Slot, Slots, register_rule
from optiframe.rules.sgd import MomentumRule


@register_rule("rmsprop")
class RMSprop(MomentumRule, frozen=True):
    """v = alpha v + (1 - alpha) g^2, then momentum (`MomentumRule`) on u = g/D.

    D = sqrt(v) + eps (`eps_mode: outside`; torch) or sqrt(v + eps) (`inside`; Keras 3, optax).
    `centered` keeps a = alpha a + (1 - alpha) g and uses v - a^2 for v. From optax: v starts at
    `initial_scale`, and `bias_correction` divides v and a by 1 - alpha^t.
    Tieleman and Hinton 2012, lecture 6.5; Graves 2013, "Generating Sequences With Recurrent
    Neural Networks".
    """

    default_lr: ClassVar = 1e-2
    start_options: ClassVar = ("initial_scale",)

    alpha: Beta = 0.99
    eps: NonNegative = 1e-8
    eps_mode: Literal["outside", "inside"] = "outside"
    centered: bool = False
    initial_scale: NonNegative = 0.0
    bias_correction: bool = False

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        # The centered denominator is a difference, which rounding could take to zero.
        mean = {"grad_avg": EXACT} if self.centered else {}
        square = Slot(self.initial_scale, kind="exact" if self.centered else "positive")
        return {"square_avg": square, **mean, **super().slots(shape)}

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        k = {"lr": lr, "momentum": self.momentum, "eps": self.eps}
        k |= {"alpha": self.alpha, "1-alpha": xp.complement(self.alpha)}
        if self.bias_correction:
            k["debias"] = 1 / bias_correction(xp, self.alpha, t)
        return k

    def update(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        def debiased(x: Array) -> Array:
            return x * k["debias"] if self.bias_correction else x

        slots = {"square_avg": blend(s["square_avg"], g * g, k, "alpha")}
        square = debiased(slots["square_avg"])
        if self.centered:
            slots["grad_avg"] = blend(s["grad_avg"], g, k, "alpha")
            mean = debiased(slots["grad_avg"])
            square = xp.maximum(square - mean * mean, 0.0)  # Rounding can take it below 0.
        change, momentum = self.descend(g / root(xp, square, k["eps"], self.eps_mode), s, k)
        return change, slots | momentum
