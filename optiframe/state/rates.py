"""The rates that the last update applied. The state keeps only the main one, as `last_lr`."""

from collections.abc import Sequence

from optiframe.base.ops import Array, Ops
from optiframe.plan.plan import Counters, Plan
from optiframe.state.written import Written, in_force, ratio, scheduled


def _before(
    xp: Ops, plan: Plan, counters: Counters, written: Written, updates: Array
) -> dict[str, Array]:
    """All settings, as the schedules had them so many updates ago."""
    earlier = counters | {"step": xp.maximum(counters["step"] - updates, 0)}
    return plan.nominals | dict(in_force(xp, plan, scheduled(xp, plan, earlier), written))


def of_last_call(
    xp: Ops, plan: Plan, counters: Counters, written: Written, has_updated: Array = True
) -> dict[str, Array]:
    """All settings of the last call of the step, worked out from the counters after it.

    The main rate may have been written since, or its unit advanced. A group's own rate that follows
    it in that is taken back by the same factor.
    """
    values, main = _before(xp, plan, counters, written, xp.count(has_updated)), plan.settings["lr"]
    applied = xp.where(has_updated, counters["last_lr"], values["lr"])
    back = ratio(xp, applied, values["lr"])
    is_scaled = xp.both(written.has("lr"), written.values.get("lr") != main.peak(xp))
    for own in plan.group_rates:
        follows = is_scaled if main.unit == "updates" else own.unit == main.unit
        factor = xp.where(written.has(own.key), 1.0, xp.where(follows, back, 1.0))
        values[own.key] = values[own.key] * factor
    return values | {"lr": applied}


def of_groups(
    xp: Ops, plan: Plan, counters: Counters, every: Sequence[Written]
) -> dict[str, Array]:
    """The rate of each of the spec's groups, and of each of the host's if it has several."""
    values, found = of_last_call(xp, plan, counters, every[0]), {}
    main = values["lr"]
    for position, group in enumerate(plan.spec.groups):
        key = f"groups[{position}].lr"
        scale = 0.0 if group.frozen else values.get(f"{key}_scale", 1.0)
        rate = main if group.lr is None else values[key]
        found[key] = rate * scale + 0 * main  # Each has the main rate's type.
    if len(every) > 1:
        first, *rest = (_before(xp, plan, counters, written, 1)["lr"] for written in every)
        rates = [main, *(rate * ratio(xp, main, first) for rate in rest)]
        found |= {f"param_groups[{number}].lr": x for number, x in enumerate(rates)}
    return found
