"""Adadelta."""

from typing import ClassVar

from optiframe.base.fields import Fraction, Positive
from optiframe.base.ops import Array, Ops
from optiframe.rules.arithmetic import blend
from optiframe.rules.base import POSITIVE, Rule, Scalars, Slot, Slots, register_rule


@register_rule("adadelta")
class Adadelta(Rule, frozen=True):
    """v = rho v + (1 - rho) g^2;  u = g sqrt((x + eps)/(v + eps));  x = rho x + (1 - rho) u^2;
    p -= lr u, or with `ascend`, as in optax when it is given no rate, p += lr u.

    Zeiler 2012, "ADADELTA: An Adaptive Learning Rate Method".
    """

    default_lr: ClassVar = 1.0

    rho: Fraction = 0.9
    eps: Positive = 1e-6
    ascend: bool = False

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {"square_avg": POSITIVE, "acc_delta": POSITIVE}

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        size = lr if self.ascend else -lr
        return {"size": size, "eps": self.eps, "rho": self.rho, "1-rho": xp.complement(self.rho)}

    def update(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        v = blend(s["square_avg"], g * g, k, "rho")
        u = g * xp.sqrt((s["acc_delta"] + k["eps"]) / (v + k["eps"]))
        return k["size"] * u, {"square_avg": v, "acc_delta": blend(s["acc_delta"], u * u, k, "rho")}
