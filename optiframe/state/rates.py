"""The rates that the last update applied. The state keeps only the main one, as `last_lr`."""

from collections.abc import Sequence

from optiframe.base.ops import Array, Ops
from optiframe.plan.plan import Counters, Plan
from optiframe.state.written import Written, in_force, ratio, scheduled


def settings_before(
    xp: Ops, plan: Plan, counters: Counters, written: Written, updates: Array = 1
) -> dict[str, Array]:
    """All settings, as the schedules had them so many updates ago."""
    earlier = counters | {"step": xp.maximum(counters["step"] - updates, 0)}
    return plan.nominals | dict(in_force(xp, plan, scheduled(xp, plan, earlier), written))


def of_groups(
    xp: Ops, plan: Plan, counters: Counters, every: Sequence[Written]
) -> dict[str, Array]:
    """The rate of each of the spec's groups, and of each of the host's if it has several."""
    found: dict[str, Array] = {}
    if not plan.spec.groups and len(every) < 2:
        return found
    first, *rest = (settings_before(xp, plan, counters, written) for written in every)
    main = counters["last_lr"]
    # The main rate may have been written since, or its unit advanced. Rates that follow it in that
    # are taken back by the same factor.
    back = ratio(xp, main, first["lr"])
    for position, group in enumerate(plan.spec.groups):
        key, rate = f"groups[{position}].lr", main
        if group.lr is not None:
            follows = plan.settings["lr"].unit in ("updates", plan.settings[key].unit)
            rate = first[key] * xp.where(every[0].has(key), 1.0, back if follows else 1.0)
        found[key] = rate * (0.0 if group.frozen else first.get(f"{key}_scale", 1.0)) + 0 * main
    if rest:
        rates = [main, *(values["lr"] * back for values in rest)]
        found |= {f"param_groups[{number}].lr": x for number, x in enumerate(rates)}
    return found
