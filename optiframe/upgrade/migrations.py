"""From each earlier format of the optimizer's state to today's, wherever that state was saved.

Format 1 had one count for all parameters, and kept what a rule carries among the run's counters,
as `name@cohort`. In format 2 both are tallies of each parameter. Format 3 differs from it in the
roles and layouts that it rests on, so a run that goes on under the earlier ones stays in format 2.

Keras and optax state has no version, so where the two plans differ, today's has one array more.
Format 4 adds the samples of the weights, the count of skips in a row and a summary of the spec. A
run can go on without each of them, and one under the earlier roles keeps them too.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from optiframe.base import versions
from optiframe.base.ops import NUMPY, Array, Ops
from optiframe.errors import CheckpointError, OptiframeWarning, listed
from optiframe.plan.plan import IN_A_ROW, SEEN, STEP, Cohort, Counters, Plan
from optiframe.rules import Scalars
from optiframe.schedules.clock import LIMB
from optiframe.state import progress
from optiframe.state.storage import Storage
from optiframe.state.tallies import Columns

FORMAT = 4
_LAST_WITH_EARLIER_ROLES = 2


def format_of(plan: Plan) -> int:
    return _LAST_WITH_EARLIER_ROLES if plan.is_earlier else FORMAT


def has_earlier_roles(version: int) -> bool:
    return version <= _LAST_WITH_EARLIER_ROLES


def needs_earlier_roles(plan: Plan, is_old: bool) -> bool:
    """Whether state goes on under them. `is_old` is `has_earlier_roles` of its format."""
    return is_old and bool(plan.is_earlier or plan.changed_since_earlier)


def take_roles(storage: Storage, is_old: bool) -> None:
    """Before checked state is written into it."""
    plan = storage.plan
    if (earlier := needs_earlier_roles(plan, is_old)) == plan.is_earlier:
        return
    if earlier:
        warn_of_earlier_roles(plan)
    elif not all(info.earlier or info.bare for info in plan.described):
        raise CheckpointError(
            "this optimizer comes from a pickle that has only the earlier roles of its parameters, "
            "and the state rests on today's. Load it into a new optimizer."
        )
    storage.redescribe(earlier)


def check_new(plan: Plan) -> None:
    """For a plan that is first made when state may be there already."""
    if plan.is_earlier:
        warn_of_earlier_roles(plan)
    else:
        plan.check_selectors()


def warn_of_earlier_roles(plan: Plan) -> None:
    if names := plan.changed_since_earlier:
        warnings.warn(
            f"this state was saved when {listed(names)} had other roles or layouts than today, "
            "and the run goes on under those. A new optimizer would follow "
            "optiframe.explain(spec, model).",
            OptiframeWarning,
            stacklevel=2,
        )


def version_of(saved: Mapping[str, Any]) -> int:
    return versions.readable(saved["format"], FORMAT, "the state")


def portable(saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """What `Optimizer.state_dict` gave."""
    if version_of(saved) > 1:
        return saved
    counts = {STEP: saved["counters"]["step"]}
    return {**saved, "params": {n: {**x, "counts": counts} for n, x in saved["params"].items()}}


def tallies(xp: Ops, cohort: Cohort, counters: Counters) -> Scalars:
    """Those of a cohort's parameters that format 1 kept among the counters."""
    carried = {
        tally: counters.get(f"{name}@{cohort.key}", cohort.first_tallies[tally])
        for name, tally in cohort.carried.items()
    }
    return cohort.counts_after(xp, progress.updates_done(xp, {"step_high": 0} | counters)) | carried


TODAYS_ROLES = "roles_of_format_3"
"""Keras and optax state has no version, so it has an array of this name where the roles matter."""


def is_marked(plan: Plan) -> bool:
    """Whether its state has `TODAYS_ROLES`."""
    return not plan.is_earlier and bool(plan.changed_since_earlier)


# Keras and flax restore into the arrays that they find, by position or name, and tell nobody. So
# those states keep all of format 1's counters, and add to them.
ADDED_COUNTERS = ("step_high", "as_of", IN_A_ROW)
"""`as_of` is the run's count when the tallies were written."""


def split_counters(plan: Plan, counters: Counters, columns: Columns) -> tuple[Counters, Counters]:
    """Format 1's counters, and the added ones."""
    old = {name: x for name, x in counters.items() if name not in ADDED_COUNTERS}
    for cohort, indices in plan.cohorts.items():
        old |= {f"{n}@{cohort.key}": columns[x][..., indices[0]] for n, x in cohort.carried.items()}
    added = {name: counters[name] for name in ADDED_COUNTERS if name in counters}
    return old, added | {"as_of": counters["step"]}


def current_tallies(
    xp: Ops, plan: Plan, counters: Counters, held: Columns, as_of: Array
) -> Columns:
    """`held`, unless the counters were set without it: then all parameters have the run's count."""
    columns, stale = dict(held), counters["step"] != as_of
    for cohort, indices in plan.cohorts.items():
        inside = np.isin(np.arange(len(plan.infos)), indices)
        for name, value in tallies(xp, cohort, counters).items():
            old = columns[name]
            chosen = xp.both(stale[..., None], xp.constant(inside, None, old))
            columns[name] = xp.where(chosen, xp.convert(value, old)[..., None], old)
    return columns


def entries(
    plan: Plan, saved: Sequence[Mapping[str, Any]]
) -> tuple[Counters | None, list[dict[str, Any]]]:
    """The run's counters and each parameter's state, from dicts of which one held the counters.

    That is a torch optimizer's `state`, where a parameter without slots has had no gradient.
    """
    counters = next((dict(entry) for entry in saved if "step" in entry), None)
    if counters is None:
        if any(saved):
            raise CheckpointError("the saved state has slots but no step counter")
        return None, [{} for _ in saved]
    first, result = plan.first_counters(), []
    counters = {n: progress.to_python(x) for n, x in counters.items() if n in first or "@" in n}
    for index, (entry, cohort) in enumerate(zip(saved, plan.cohort_of, strict=True)):
        result.append({name: x for name, x in entry.items() if name not in counters})
        if cohort and (result[-1] or not plan.required_slots(index)):
            result[-1] |= tallies(NUMPY, cohort, counters)
    return {name: counters.get(name, x) for name, x in first.items()}, result


def reference_driver(saved: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments and the state of a NumPy driver, from the attributes in its pickle."""

    def joined(dicts: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
        return {n: np.array([x[n] for x in dicts] if members else dicts[0][n]) for n in dicts[0]}

    plan, members = Plan(saved["_plan"].spec, saved["_plan"].infos), saved["members"]
    counters = joined(saved["_counters"])
    slots = [joined(of_members) for of_members in zip(*saved["_slots"], strict=True)]
    kept = [tallies(NUMPY, cohort, counters) if cohort else {} for cohort in plan.cohort_of]
    for of_param, old in zip(kept, slots, strict=True):
        of_param |= {SEEN: old.pop(SEEN)} if SEEN in old else {}
    for unit in plan.units:
        counters[unit] += counters.pop(f"{unit}_high") * LIMB
    run = {name: x for name, x in counters.items() if "@" not in name}
    written = {"lr": saved["_rate"]} if saved["_rate"] != plan.nominal_lr else {}
    state = {"snapshot": (run, slots, kept), "settings": [written]}
    return (plan.spec, saved["params"], members, plan.infos), state
