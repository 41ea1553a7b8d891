"""An optimizer's state as plain data that does not depend on the framework.

Slots are keyed by parameter name and held in the canonical layout.
"""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from optiframe.chain import Plan
from optiframe.checkpoint.fitting import Entry, entries_for
from optiframe.checkpoint.names import Names
from optiframe.driver import Driver, Snapshot
from optiframe.errors import CheckpointError, OptiframeWarning, SpecError
from optiframe.ops import NUMPY
from optiframe.params import ParamInfo
from optiframe.schedules.base import LIMB
from optiframe.spec import Spec

FORMAT = 1

# These options change what a slot's numbers mean, but not its name or shape.
_SLOT_MEANING = ("lr_in_momentum", "amsgrad_mode")


class _Checked(NamedTuple):
    snapshot: Snapshot
    rate: float
    values: list[np.ndarray] | None


def to_canonical(info: ParamInfo, x: np.ndarray, members: int | None) -> np.ndarray:
    if members is None:
        return np.asarray(info.to_canonical(NUMPY, x))
    return np.stack([info.to_canonical(NUMPY, member) for member in x])


def from_canonical(info: ParamInfo, x: np.ndarray, members: int | None) -> np.ndarray:
    if members is None:
        return np.asarray(info.from_canonical(NUMPY, x))
    return np.stack([info.from_canonical(NUMPY, member) for member in x])


def export_state(
    driver: Driver, backend: str, with_params: bool = False, plan: Plan | None = None
) -> dict[str, Any]:
    """`plan` is the driver's, unless the caller knows the parameters' names and layouts better."""
    plan, snapshot = plan or driver.plan, driver.snapshot()
    counters = {name: x for name, x in snapshot.counters.items() if "@" not in name}
    for unit in plan.units:
        counters[unit] = counters[unit] + counters.pop(f"{unit}_high").astype(np.int64) * LIMB
    params: dict[str, dict[str, Any]] = {}
    for index, (info, cohort) in enumerate(zip(plan.infos, plan.cohort_of, strict=True)):
        slots = dict(snapshot.slots[index])
        for name, slot in plan.slots(index).items():
            if slot.shape is None:
                slots[name] = to_canonical(info, slots[name], driver.members)
        if cohort:  # Cohorts depend on the host, so what a rule carries is saved per parameter.
            slots |= {n: snapshot.counters[f"{n}@{cohort.key}"] for n in cohort.rule.carried}
        params[info.name] = {
            "rule": cohort and cohort.rule.name,
            "role": info.role,
            "shape": list(info.canonical_shape),
            "axes": None if info.bare else list(info.axes),
            "slots": slots,
        }
    if with_params:
        for info, array in zip(plan.infos, driver.arrays(), strict=True):
            params[info.name]["value"] = to_canonical(info, driver.to_numpy(array), driver.members)
    rate = driver.get_rate()
    return {
        "format": FORMAT,
        "backend": backend,
        "spec": _spec_data(plan.spec),
        "written_lr": None if np.float32(rate) == np.float32(plan.nominal_lr) else rate,
        "counters": {name: x.tolist() for name, x in counters.items()},
        "params": params,
    }


def _spec_data(spec: Spec) -> dict[str, Any] | None:
    try:
        return spec.to_dict()
    except SpecError:  # It holds a Python callable.
        return None


def import_state(
    driver: Driver,
    backend: str,
    saved: Mapping[str, Any],
    names: Names | None = None,
    plan: Plan | None = None,
) -> None:
    if not isinstance(names, Mapping | None):
        raise TypeError(f"names: got a {type(names).__name__}, expected {{saved name: name here}}")
    if isinstance(saved, Mapping) and "param_groups" in saved:
        raise CheckpointError(
            "this is a torch optimizer's state dict: load it into that optimizer (ours is "
            "`.native`), and if it is a stock one, pass it to `adopt`"
        )
    try:
        checked = _checked(plan or driver.plan, driver.members, backend, saved, names)
    except (KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"this is not an optiframe state dict: {error!r}") from error
    if checked.values is not None:
        driver.assign(checked.values)
    driver.restore(checked.snapshot)
    driver.set_rate(checked.rate)
    if not checked.snapshot.counters["step"].any():
        start_from_current_weights(driver)


def start_from_current_weights(driver: Driver) -> None:
    """Before the first update, the initial weights are whatever the parameters hold now."""
    average = driver.plan.spec.moving_average
    if not (average and average.starts_at_zero):
        driver.resync()


def _checked(
    plan: Plan, members: int | None, backend: str, saved: Mapping[str, Any], names: Names | None
) -> _Checked:
    """What `saved` holds, in the driver's layout, or a `CheckpointError` if it does not fit."""
    if saved["format"] > FORMAT:
        raise CheckpointError(
            f"the state has format {saved['format']}, but this optiframe reads up to {FORMAT}; "
            "upgrade optiframe"
        )
    lead = () if members is None else (members,)
    entries = entries_for(plan, backend, saved, names)
    _same_members(np.shape(saved["counters"]["step"]), lead)
    all_slots, carried = [], {}
    for index, (entry, cohort) in enumerate(zip(entries, plan.cohort_of, strict=True)):
        slots = _checked_slots(plan, index, entry, members)
        if cohort:
            for name in cohort.rule.carried:
                carried[f"{name}@{cohort.key}"] = slots.pop(name).astype(np.float64)
        all_slots.append(slots)
    counters = _checked_counters(plan, saved["counters"], lead) | carried
    rate = plan.nominal_lr if saved["written_lr"] is None else saved["written_lr"]
    if not 0 <= rate < np.inf:
        raise CheckpointError(f"the saved rate is {rate!r}")
    values = None
    if any("value" in entry for entry in entries):
        values = [
            from_canonical(i, _numbers(i.name, e["value"], lead + i.canonical_shape), members)
            for i, e in zip(plan.infos, entries, strict=True)
        ]
    _compare_specs(saved["spec"], _spec_data(plan.spec))
    return _Checked(Snapshot(counters, all_slots), float(rate), values)


def _checked_slots(
    plan: Plan, index: int, entry: Entry, members: int | None
) -> dict[str, np.ndarray]:
    """One parameter's slots, and the scalars that its rule carries."""
    info, cohort, declared = plan.infos[index], plan.cohort_of[index], plan.slots(index)
    rule = cohort and cohort.rule.name
    if entry["rule"] != rule:
        raise CheckpointError(
            f"{info.name} was saved with the rule {entry['rule'] or 'frozen'}, "
            f"but this optimizer has {rule or 'frozen'}"
        )
    _same_shape(info.name, tuple(entry["shape"]), info.canonical_shape)
    carried = cohort.rule.carried if cohort else {}
    _same_names(f"the slots of {info.name}", entry["slots"], [*declared, *carried])
    lead = () if members is None else (members,)
    slots = {}
    for name, value in entry["slots"].items():
        shape = declared[name].shape if name in declared else ()
        expected = lead + (info.canonical_shape if shape is None else shape)
        value = _numbers(f"the slot {name} of {info.name}", value, expected)
        slots[name] = from_canonical(info, value, members) if shape is None else value
    return slots


def _compare_specs(theirs: Mapping[str, Any] | None, ours: Mapping[str, Any] | None) -> None:
    if theirs is None or ours is None:
        return
    changes = {
        key: f"{key} was {theirs[key]} and is now {value}"
        for key, value in ours.items()
        if key != "format" and theirs.get(key, value) != value
    }
    for key in filter(changes.__contains__, _SLOT_MEANING):
        raise CheckpointError(f"{changes[key]}, which gives the saved slots another meaning")
    if changes:
        warnings.warn(
            f"the run goes on under another spec: {'; '.join(changes.values())}",
            OptiframeWarning,
            stacklevel=2,
        )


def _same_members(saved: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if saved != expected:
        theirs, ours = (f"{x[0]} members" if x else "a single model" for x in (saved, expected))
        raise CheckpointError(f"the state is that of {theirs}, but this optimizer has {ours}")


def _checked_counters(
    plan: Plan, saved: Mapping[str, Any], lead: tuple[int, ...]
) -> dict[str, np.ndarray]:
    first = {n: x for n, x in plan.first_counters().items() if "@" not in n and "_high" not in n}
    _same_names("the counters", saved, list(first))
    counters = {}
    for name, start in first.items():
        value = _numbers(f"the counter {name}", saved[name], lead)
        limit = {"pending": plan.spec.accumulate}.get(name, 2**60 if name in plan.units else 2**31)
        if isinstance(start, int) and not np.all((value >= 0) & (value < limit) & (value % 1 == 0)):
            raise CheckpointError(f"the counter {name} is {saved[name]}, not in 0..{limit - 1}")
        counters[name] = value.astype(type(start))
    for unit in plan.units:
        counters[f"{unit}_high"], counters[unit] = map(np.asarray, divmod(counters[unit], LIMB))
    return counters


def _numbers(what: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError:  # Ragged lists.
        array = np.array(None)
    if array.dtype.kind not in "fiu":
        raise CheckpointError(f"{what} does not hold numbers")
    _same_shape(what, array.shape, shape)
    return array


def _same_shape(what: str, saved: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if saved != expected:
        raise CheckpointError(f"{what} was saved with shape {saved}, but here it has {expected}")


def _same_names(what: str, saved: Mapping[str, Any], expected: list[str]) -> None:
    missing = [name for name in expected if name not in saved]
    extra = sorted(set(saved) - set(expected))
    if missing or extra:
        problems = [f"the saved state lacks {missing}"] * bool(missing)
        problems += [f"this optimizer has no {extra}"] * bool(extra)
        raise CheckpointError(f"{what} differ: {' and '.join(problems)}")
