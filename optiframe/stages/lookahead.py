"""Lookahead."""

from typing import Annotated, ClassVar

from msgspec import Meta

from optiframe.base.fields import Period
from optiframe.base.ops import Ops, known_zero
from optiframe.rules import Scalars, Slot
from optiframe.stages.base import Flags, ParamUpdate, Stage, Step


class Lookahead(Stage, frozen=True, kw_only=True):
    """After every period-th update: slow += step_size (p - slow), then p = slow.

    Zhang et al. 2019, "Lookahead Optimizer: k steps forward, 1 step back".

    `reset_state` restarts the rule, the stages' slots and the rate's schedule at each sync, as
    optax can.
    """

    key: ClassVar = "lookahead"
    has_shorthand: ClassVar = False
    slot_prefix: ClassVar = ""

    period: Period = 6
    step_size: Annotated[float, Meta(gt=0, le=1)] = 0.5
    reset_state: bool = False

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {"slow": Slot("param")}

    def restart_period(self) -> int | None:
        return self.period if self.reset_state else None

    def step_scalars(self, step: Step) -> Scalars:
        return {f"{self.key}.step_size": self.step_size}

    def flags(self, step: Step) -> Flags:
        return {f"{self.key}.sync": step.ends_period(self.period)}

    def after_rule(self, xp: Ops, u: ParamUpdate, k: Scalars, flags: Flags) -> None:
        sync, slow = xp.both(flags[f"{self.key}.sync"], flags["applies"]), u.old["slow"]
        if known_zero(sync):
            return
        gap = xp.finite_or_zero(xp.widen(u.param(xp)) - slow)
        moved = slow + xp.cast(k[f"{self.key}.step_size"], gap) * gap
        u.new["slow"] = xp.where(sync, u.allowed(moved), slow)
        u.jump(xp, sync, u.new["slow"])
        if self.reset_state:
            for name, slot in (u.declared | u.of_stages).items():
                if slot.start == "places":  # They never change.
                    continue
                first = slot.first_value(xp, u.param(xp))
                u.new[name] = xp.where(sync, first, u.new.get(name, u.old[name]))
