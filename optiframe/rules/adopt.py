"""ADOPT."""

from optiframe.base.fields import Beta, NonNegative, Positive
from optiframe.base.ops import Array, Ops
from optiframe.rules.arithmetic import beta_scalars, blend
from optiframe.rules.base import SIGNED, UNSET, Rule, Scalars, Slot, Slots, register_rule


@register_rule("adopt")
class Adopt(Rule, frozen=True):
    """u = g / max(sqrt(v), eps), clipped to (t - 1)^clip_power unless that is null
    m = b1 m + (1 - b1) u;  p -= lr m;  and only then v = b2 v + (1 - b2) g^2

    The first gradient only sets v = g^2. `nesterov` steps by b1 m + (1 - b1) u.
    Taniguchi et al. 2024, "ADOPT: Modified Adam Can Converge with Any β2 with the Optimal Rate".
    """

    betas: tuple[Beta, Beta] = (0.9, 0.9999)
    eps: Positive = 1e-6
    clip_power: NonNegative | None = 0.25
    nesterov: bool = False

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {"exp_avg": SIGNED, "exp_avg_sq": Slot(UNSET, kind="positive")}

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        k = beta_scalars(xp, self.betas)
        if self.clip_power is not None:
            k["limit"] = xp.power(xp.maximum(t - 1, 1.0), self.clip_power)
        return k | {"lr": lr, "eps": self.eps}

    def update(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        is_first, square = s["exp_avg_sq"] < 0, g * g
        v = xp.where(is_first, square, s["exp_avg_sq"])
        u = xp.where(is_first, 0.0, g / xp.maximum(xp.sqrt(v), k["eps"]))
        if self.clip_power is not None:
            u = xp.maximum(xp.minimum(u, k["limit"]), -k["limit"])
        m = blend(s["exp_avg"], u, k, "b1")
        slots = {"exp_avg": m, "exp_avg_sq": blend(v, square, k, "b2")}
        return -k["lr"] * (blend(m, u, k, "b1") if self.nesterov else m), slots
