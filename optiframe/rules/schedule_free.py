"""Schedule-free SGD and AdamW."""

from typing import Annotated, ClassVar

from msgspec import Meta

from optiframe.base.fields import Beta, Count, NonNegative
from optiframe.base.ops import Array, Ops
from optiframe.rules.arithmetic import bias_correction, blend
from optiframe.rules.base import POSITIVE, Rule, Scalars, Slot, Slots, register_rule

Interpolation = Annotated[float, Meta(gt=0, lt=1)]


class ScheduleFree(Rule, frozen=True):
    """Steps z along a direction u, averages it into x, and trains at p = (1 - b) z + b x.

    z -= lr (u + weight_decay p);  x += c (z - x),  c = w / sum(w),  w = t^r max(lr)^weight_lr_power

    `warmup_lead` is the length of the rate's linear warm-up from 0. During it, w takes the next
    update's rate, as in optax.
    Only z is stored; `averaged()` recovers x, the weights to evaluate with.
    Defazio et al. 2024, "The Road Less Scheduled".
    """

    decay_mode: ClassVar = "decoupled"
    own_decay: ClassVar = "decoupled"
    carried: ClassVar = {"weight_sum": 0.0, "max_lr": 0.0}
    refuses: ClassVar = {
        "lookahead": "it would move the parameters away from the rule's own two sequences",
        "moving_average": "the rule keeps an average itself, which averaged() gives",
    }

    r: NonNegative = 0.0
    weight_lr_power: NonNegative = 2.0

    @property
    def interpolation(self) -> float:
        raise NotImplementedError

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {"z": Slot("param")}

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        rate, earlier = lr, carried["weight_sum"]
        if steps := float(self.warmup_lead):  # type: ignore[attr-defined]
            rate = lr * xp.minimum(t, steps) / xp.maximum(xp.minimum(t - 1, steps), 1.0)
            # The first update's rate is 0, so its weight is added in the second update.
            earlier = xp.where(xp.both(t > 1, t < 3), xp.power(lr, self.weight_lr_power), earlier)
        max_lr = xp.maximum(carried["max_lr"], rate)
        weight = xp.power(t, self.r) * xp.power(max_lr, self.weight_lr_power)
        total = earlier + weight
        c = weight / xp.where(total > 0, total, 1.0)  # A warm-up from 0 starts with no weight.
        size = -lr * (1 - c) * xp.complement(self.interpolation)
        return {"max_lr": max_lr, "weight_sum": total, "lr": lr, "c": c, "size": size}

    def move(self, p: Array, u: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        u = u + k["weight_decay"] * p
        z = s["z"] - k["lr"] * u
        return k["c"] * (z - p) + k["size"] * u, {"z": z}

    def evaluation(self, xp: Ops, p: Array, s: Slots) -> Array:
        return p + (1 - 1 / self.interpolation) * (s["z"] - p)


@register_rule("schedule_free_sgd")
class ScheduleFreeSGD(ScheduleFree, frozen=True):
    """`ScheduleFree` with u = g and b = momentum."""

    default_lr: ClassVar = 1.0

    momentum: Interpolation = 0.9
    warmup_lead: Count = 0  # Last in each subclass, since pickles hold the fields by position.

    @property
    def interpolation(self) -> float:
        return self.momentum

    def update(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        return self.move(p, g, s, k)


@register_rule("schedule_free_adamw")
class ScheduleFreeAdamW(ScheduleFree, frozen=True):
    """`ScheduleFree` with b = b1, v = b2 v + (1 - b2) g^2 and u = g / (sqrt(v/c2) + eps)."""

    default_lr: ClassVar = 2.5e-3

    betas: tuple[Interpolation, Beta] = (0.9, 0.999)
    eps: NonNegative = 1e-8
    warmup_lead: Count = 0

    @property
    def interpolation(self) -> float:
        return self.betas[0]

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return super().slots(shape) | {"exp_avg_sq": POSITIVE}

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        k, b2 = super().scalars(xp, t, lr, carried), self.betas[1]
        k["b2"], k["1-b2"], k["eps"] = b2, xp.complement(b2), self.eps
        k["debias"] = 1 / bias_correction(xp, b2, t)
        return k

    def update(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        v = blend(s["exp_avg_sq"], g * g, k, "b2")
        change, slots = self.move(p, g / (xp.sqrt(v * k["debias"]) + k["eps"]), s, k)
        return change, slots | {"exp_avg_sq": v}
