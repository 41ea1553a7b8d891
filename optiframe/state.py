"""An optimizer's state as plain data that does not depend on the framework.

Slots are keyed by parameter name and held in the canonical layout.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from optiframe.chain import Plan
from optiframe.driver import Driver, Snapshot
from optiframe.errors import CheckpointError
from optiframe.ops import NUMPY
from optiframe.params import ParamInfo
from optiframe.schedules.base import LIMB

FORMAT = 1


def to_canonical(info: ParamInfo, x: np.ndarray, members: int | None) -> np.ndarray:
    if members is None:
        return np.asarray(info.to_canonical(NUMPY, x))
    return np.stack([info.to_canonical(NUMPY, member) for member in x])


def from_canonical(info: ParamInfo, x: np.ndarray, members: int | None) -> np.ndarray:
    if members is None:
        return np.asarray(info.from_canonical(NUMPY, x))
    return np.stack([info.from_canonical(NUMPY, member) for member in x])


def export_state(driver: Driver) -> dict[str, Any]:
    plan, snapshot = driver.plan, driver.snapshot()
    counters = {name: x for name, x in snapshot.counters.items() if "@" not in name}
    for unit in plan.units:
        counters[unit] = counters[unit] + counters.pop(f"{unit}_high").astype(np.int64) * LIMB
    params = {}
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
            "slots": slots,
        }
    rate = driver.get_rate()
    return {
        "format": FORMAT,
        "written_lr": None if np.float32(rate) == np.float32(plan.nominal_lr) else rate,
        "counters": {name: x.tolist() for name, x in counters.items()},
        "params": params,
    }


def import_state(driver: Driver, saved: Mapping[str, Any]) -> None:
    try:
        snapshot, rate = checked_state(driver, saved)
    except (KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"this is not an optiframe state dict: {error!r}") from error
    driver.restore(snapshot)
    driver.set_rate(rate)


def checked_state(driver: Driver, saved: Mapping[str, Any]) -> tuple[Snapshot, float]:
    """The snapshot and rate in `saved`, or a `CheckpointError` that says why it does not fit."""
    if saved["format"] > FORMAT:
        raise CheckpointError(
            f"the state has format {saved['format']}, but this optiframe reads up to {FORMAT}; "
            "upgrade optiframe"
        )
    plan, members = driver.plan, driver.members
    lead = () if members is None else (members,)
    _same_names("the parameters", saved["params"], [info.name for info in plan.infos])
    counters = _checked_counters(plan, saved["counters"], lead)
    all_slots = []
    for index, (info, cohort) in enumerate(zip(plan.infos, plan.cohort_of, strict=True)):
        entry, declared = saved["params"][info.name], plan.slots(index)
        rule = cohort and cohort.rule.name
        if entry["rule"] != rule:
            raise CheckpointError(
                f"{info.name} was saved with the rule {entry['rule'] or 'frozen'}, "
                f"but this optimizer has {rule or 'frozen'}"
            )
        _same_shape(info.name, tuple(entry["shape"]), info.canonical_shape)
        carried = cohort.rule.carried if cohort else {}
        _same_names(f"the slots of {info.name}", entry["slots"], [*declared, *carried])
        slots = {}
        for name, value in entry["slots"].items():
            shape = declared[name].shape if name in declared else ()
            expected = lead + (info.canonical_shape if shape is None else shape)
            value = _numbers(f"the slot {name} of {info.name}", value, expected)
            if cohort and name in carried:
                counters[f"{name}@{cohort.key}"] = value.astype(np.float64)
            else:
                slots[name] = from_canonical(info, value, members) if shape is None else value
        all_slots.append(slots)
    rate = plan.nominal_lr if saved["written_lr"] is None else saved["written_lr"]
    if not 0 <= rate < np.inf:
        raise CheckpointError(f"the saved rate is {rate!r}")
    return Snapshot(counters, all_slots), float(rate)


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
    array = np.asarray(value)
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
