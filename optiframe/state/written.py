"""The settings that were written during a run, and the values in force under them and the spec.

A storage keeps written settings in a dict by key. Each is a number, or a vector over the members.
"""

from typing import Any, NamedTuple

import numpy as np

from optiframe.base.ops import Array, Ops
from optiframe.plan.plan import Counters, Plan
from optiframe.spec.settings import Values
from optiframe.state.progress import clock_of

Settings = dict[str, Any]
"""The written settings of one host group."""


class Written(NamedTuple):
    """One host group's written settings, in the form that a step takes."""

    values: Values
    flags: Values = {}  # noqa: RUF012  Never changed.
    """Whether a key was written, for keys that `values` holds either way."""
    complements: Values = {}  # noqa: RUF012
    """The value of `1 - x` for each fraction `x`, whose digits 32 bits would lose."""

    def has(self, key: str) -> Array:
        return self.flags.get(key, key in self.values)


def flagged(plan: Plan) -> list[str]:
    """The keys that need a flag. For any other, writing the spec's own number changes nothing."""
    moving = [x for x in plan.moving if x.is_traced or not x.keeps_shape]
    return [x.key for x in (*moving, *plan.group_rates)]


def scheduled(xp: Ops, plan: Plan, counters: Counters) -> Values:
    """The current values of the spec's own schedules and traced settings."""
    now = {}
    for setting in plan.moving:
        period = plan.restart_period if setting.is_rate else None
        count = clock_of(xp, counters, setting, period)
        if plan.updates_per_count > 1 and setting.unit == "updates":
            count = count._replace(low=count.low // plan.updates_per_count)
        now[setting.key] = setting.at(xp, count)
    return now


def in_force(xp: Ops, plan: Plan, now: Values, written: Written) -> Values:
    """All settings that may differ from `plan.nominals`. `now` is what `scheduled` returned."""
    if not written.values:
        return now
    values = {**written.values, **now}
    for key, complement in written.complements.items():
        xp.with_complement(written.values[key], complement)
    for key in now.keys() & written.values.keys():
        setting, new = plan.settings[key], written.values[key]
        if setting.keeps_shape:
            peak = setting.peak(xp)
            new = xp.where(peak > 0, now[key] * ratio(xp, new, peak), now[key] + new)
        values[key] = xp.where(written.has(key), new, now[key])
    return values | _group_rates(xp, plan, values, written) if plan.group_rates else values


def _group_rates(xp: Ops, plan: Plan, values: Values, written: Written) -> Settings:
    """A group's own rate follows a written main rate in proportion, unless it is written too."""
    if "lr" not in written.values:
        return {}
    factor = ratio(xp, written.values["lr"], plan.settings["lr"].peak(xp))
    factor = xp.where(written.has("lr"), factor, 1.0)
    return {
        x.key: values.get(x.key, x.nominal) * xp.where(written.has(x.key), 1.0, factor)
        for x in plan.group_rates
    }


def ratio(xp: Ops, value: Array, peak: Array) -> Array:
    return xp.where(peak > 0, value / xp.where(peak > 0, peak, 1.0), 1.0)


def as_read(xp: Ops, plan: Plan, now: Values, written: Written) -> dict[str, Array]:
    """The settings as `hyperparams` reads them: in force, but a rate or decay at its peak."""
    values = plan.nominals | dict(in_force(xp, plan, now, written))
    for setting in (x for x in plan.settings.values() if x.keeps_shape or x.is_rate):
        key, peak = setting.key, setting.peak(xp)
        values[key] = xp.where(written.has(key), written.values.get(key, peak), peak)
    return values | _group_rates(xp, plan, values, written)


def simplest(value: Any) -> Any:
    """One float if all members have the same value, or else an array of their values."""
    value = np.array(value, np.float64)
    return float(value.flat[0]) if np.all(value == value.flat[0]) else value


def as_data(settings: Settings) -> dict[str, Any]:
    """The settings as numbers and lists, ready to be saved."""
    return {key: np.asarray(value).tolist() for key, value in settings.items()}


def of_member(settings: Settings, member: int) -> Settings:
    return {
        key: float(x[member]) if isinstance(x, np.ndarray) else x for key, x in settings.items()
    }
