"""Sign SGD and Signum."""

from typing import ClassVar

from optiframe.base.fields import Beta
from optiframe.base.ops import Array, Ops, known_zero
from optiframe.rules.arithmetic import blend
from optiframe.rules.base import SIGNED, Rule, Scalars, Slot, Slots, register_rule


@register_rule("sign_sgd")
class SignSGD(Rule, frozen=True):
    """m = momentum m + (1 - momentum) g;  p -= lr sign(m). With a momentum it is Signum.

    Bernstein et al. 2018, "signSGD: Compressed Optimisation for Non-Convex Problems".
    """

    slot_switches: ClassVar = ("momentum",)

    momentum: Beta = 0.0

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {} if known_zero(self.momentum) else {"exp_avg": SIGNED}

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        return {"lr": lr, "b1": self.momentum, "1-b1": xp.complement(self.momentum)}

    def update(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        m = blend(s["exp_avg"], g, k, "b1") if s else g
        return -k["lr"] * xp.sign(m), dict.fromkeys(s, m)
