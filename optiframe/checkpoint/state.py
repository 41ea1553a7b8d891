"""An optimizer's state as plain data that does not depend on the framework.

Slots are keyed by parameter name and held in the canonical layout.
"""

import contextlib
import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from optiframe.base.fields import plain
from optiframe.base.ops import NUMPY
from optiframe.chain import Plan, Storage, life
from optiframe.chain.plan import REMAINDER, STEP
from optiframe.chain.written import Settings
from optiframe.checkpoint import migrations, remainders, settings
from optiframe.checkpoint.fitting import Entry, entries_for
from optiframe.checkpoint.names import Names
from optiframe.errors import CheckpointError, OptiframeWarning, SpecError
from optiframe.params import ParamInfo
from optiframe.spec import Spec

# These options change what a slot's numbers mean, but not its name or shape.
_SLOT_MEANING = ("lr_in_momentum", "amsgrad_mode")


class _Checked(NamedTuple):
    snapshot: life.Snapshot
    settings: list[Settings]
    values: list[np.ndarray | None]
    """The parameters, all or none."""


def to_canonical(info: ParamInfo, x: np.ndarray, members: int | None) -> np.ndarray:
    if members is None:
        return np.asarray(info.to_canonical(NUMPY, x))
    return np.stack([info.to_canonical(NUMPY, member) for member in x])


def from_canonical(info: ParamInfo, x: np.ndarray, members: int | None) -> np.ndarray:
    if members is None:
        return np.asarray(info.from_canonical(NUMPY, x))
    return np.stack([info.from_canonical(NUMPY, member) for member in x])


def export_state(
    storage: Storage, backend: str, with_params: bool = False, plan: Plan | None = None
) -> dict[str, Any]:
    """`plan` is the storage's, unless the caller knows the parameters' names and layouts better."""
    if with_params:
        life.require_training_weights(storage, "params=True")
    plan, snapshot, members = plan or storage.plan, life.snapshot(storage), storage.members
    written = [settings.exported(plan, each) for each in storage.read_settings()]
    options = [settings.host_options(rule.options, plan.spec.rule) for rule in plan.host_rules]
    params: dict[str, dict[str, Any]] = {}
    for index, (info, cohort) in enumerate(zip(plan.infos, plan.cohort_of, strict=True)):
        slots, tallies = snapshot.slots[index], snapshot.tallies[index].items()
        for name, slot in plan.slots(index).items():
            if slot.shape is None:
                slots[name] = to_canonical(info, slots[name], members)
        params[info.name] = {
            "rule": cohort and cohort.rule.name,
            "role": info.role,
            "shape": list(info.canonical_shape),
            "axes": None if info.bare else list(info.axes),
            "counts": {name: x.tolist() for name, x in tallies if x.dtype.kind == "i"},
            "slots": slots | {name: x for name, x in tallies if x.dtype.kind == "f"},
        }
        if half := plan.compensated(index):
            params[info.name]["remainder_of"] = half.name
        group = plan.host_group_of[index]
        if options[group]:
            params[info.name]["options"] = copy.deepcopy(options[group])
        if len(written) > 1:
            params[info.name] |= copy.deepcopy(written[group])
    for info, array in zip(plan.infos, storage.read_params(), strict=True) if with_params else ():
        params[info.name]["value"] = to_canonical(info, storage.to_numpy(array), members)
    return {
        "format": migrations.FORMAT,
        "backend": backend,
        "spec": _spec_data(plan.spec),
        **written[0],
        "counters": {name: x.tolist() for name, x in snapshot.counters.items()},
        "params": params,
    }


def of_member(saved: Mapping[str, Any], member: int) -> dict[str, Any]:
    """From an ensemble's state, that of one member as a single model."""

    def one(values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value[member] for name, value in values.items()}

    params = {
        name: entry | {"counts": one(entry["counts"]), "slots": one(entry["slots"])}
        for name, entry in saved["params"].items()
    }
    changed = {"counters": one(saved["counters"]), "params": params}
    return {**saved, **changed, **settings.of_member(saved, member)}


def _spec_data(spec: Spec) -> dict[str, Any] | None:
    try:
        return spec.to_dict()
    except SpecError:  # It holds a Python callable.
        return None


def import_state(
    storage: Storage,
    backend: str,
    saved: Mapping[str, Any],
    names: Names | None = None,
    plan: Plan | None = None,
) -> None:
    life.require_training_weights(storage, "loading")
    if not isinstance(names, Mapping | None):
        raise TypeError(f"names: got a {type(names).__name__}, expected {{saved name: name here}}")
    if isinstance(saved, Mapping) and "param_groups" in saved:
        raise CheckpointError(
            "this is a torch optimizer's state dict: load it into that optimizer (ours is "
            "`.native`), and if it is a stock one, pass it to `adopt`"
        )
    try:
        checked = _checked(
            storage, plan or storage.plan, backend, migrations.portable(saved), names
        )
    except (KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"this is not an optiframe state dict: {error!r}") from error
    if any(value is not None for value in checked.values):
        storage.write_params(checked.values)
    life.restore(storage, checked.snapshot)
    storage.write_settings(checked.settings)


def _checked(
    storage: Storage, plan: Plan, backend: str, saved: Mapping[str, Any], names: Names | None
) -> _Checked:
    """What `saved` holds, in the storage's layout, or a `CheckpointError` if it does not fit."""
    members, lead = storage.members, storage.lead
    entries = entries_for(plan, backend, saved, names)
    _same_members(np.shape(saved["counters"]["step"]), lead)
    pairs = [_checked_entry(plan, index, entry, members) for index, entry in enumerate(entries)]
    counters = _checked_counters(plan, saved["counters"], lead)
    snapshot = life.Snapshot(counters, [slots for slots, _ in pairs], [x for _, x in pairs])
    values: list[Any] = [None] * len(entries)
    if any("value" in entry for entry in entries):
        values = [
            from_canonical(i, _numbers(i.name, e["value"], lead + i.canonical_shape), members)
            for i, e in zip(plan.infos, entries, strict=True)
        ]
    for index, (info, entry) in enumerate(zip(plan.infos, entries, strict=True)):
        held, half = _checked_remainder(info, entry, members), plan.compensated(index)
        values[index], remainder = remainders.fitted(values[index], held, half, lead + info.shape)
        if remainder is not None:
            snapshot.slots[index][REMAINDER] = remainder
    _compare_specs(saved["spec"], _spec_data(plan.spec))
    _compare_host_options(plan, entries)
    return _Checked(snapshot, settings.imported(storage, saved, entries), values)


def _checked_remainder(
    info: ParamInfo, entry: Entry, members: int | None
) -> remainders.Saved | None:
    if "remainder_of" not in entry:
        return None
    shape = info.canonical_shape if members is None else (members, *info.canonical_shape)
    value = _numbers(f"the remainder of {info.name}", entry["slots"][REMAINDER], shape)
    return remainders.checked(
        info.name, entry["remainder_of"], from_canonical(info, value, members)
    )


def _checked_entry(
    plan: Plan, index: int, entry: Entry, members: int | None
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """One parameter's slots, but for the remainder, and its tallies."""
    info, cohort, declared = plan.infos[index], plan.cohort_of[index], plan.slots(index)
    rule = cohort and cohort.rule.name
    if entry["rule"] != rule:
        raise CheckpointError(
            f"{info.name} was saved with the rule {entry['rule'] or 'frozen'}, "
            f"but this optimizer has {rule or 'frozen'}"
        )
    _same_shape(info.name, tuple(entry["shape"]), info.canonical_shape)
    reals = [name for name, x in plan.first_tallies(index).items() if isinstance(x, float)]
    saved = {
        n: x for n, x in entry["slots"].items() if n != REMAINDER or "remainder_of" not in entry
    }
    _same_names(f"the slots of {info.name}", saved, [*plan.required_slots(index), *reals])
    lead = () if members is None else (members,)
    slots: dict[str, np.ndarray] = {}
    for name, value in saved.items():
        shape = declared[name].shape if name in declared else ()
        expected = lead + (info.canonical_shape if shape is None else shape)
        value = _numbers(f"the slot {name} of {info.name}", value, expected)
        slots[name] = from_canonical(info, value, members) if shape is None else value
    counts = {n: _count(f"the {n} of {info.name}", x, lead) for n, x in entry["counts"].items()}
    # A count that the saved spec had no use for follows from the parameter's updates.
    derived = cohort.counts_after(NUMPY, counts[STEP]) if cohort else {}
    tallies: dict[str, Any] = {name: counts.get(name, value) for name, value in derived.items()}
    return slots, tallies | {name: slots.pop(name) for name in reals}


def _compare_specs(theirs: Mapping[str, Any] | None, ours: Mapping[str, Any] | None) -> None:
    if theirs is None or ours is None:
        return
    with contextlib.suppress(SpecError):  # Spell out the options that are newer than the file.
        theirs = {key: x for key, x in Spec(dict(theirs)).to_dict().items() if key in theirs}
    changes = {
        key: f"{key} was {theirs[key]} and is now {value}"
        for key, value in ours.items()
        if key != "format" and theirs.get(key, value) != value
    }
    _report(changes)


def _compare_host_options(plan: Plan, entries: Sequence[Entry]) -> None:
    """They are structure, which loading does not change."""
    changes = {}
    for info, group, entry in zip(plan.infos, plan.host_group_of, entries, strict=True):
        for key, theirs in entry.get("options", {}).items():
            if (ours := plain(getattr(plan.host_rules[group].options, key, theirs))) != theirs:
                changes[key] = f"{key} was {theirs} in the group of {info.name} and is now {ours}"
    _report(changes)


def _report(changes: Mapping[str, str]) -> None:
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
    first = life.whole_counters(plan)
    _same_names("the counters", saved, list(first))
    counters = {}
    for name, start in first.items():
        what, limit = f"the counter {name}", plan.spec.accumulate if name == "pending" else 2**60
        counters[name] = (
            _count(what, saved[name], lead, limit)
            if isinstance(start, int)
            else _numbers(what, saved[name], lead)
        )
    return counters


def _count(what: str, saved: Any, shape: tuple[int, ...], limit: int = 2**60) -> np.ndarray:
    value = _numbers(what, saved, shape)
    if not np.all((value >= 0) & (value < limit) & (value % 1 == 0)):
        raise CheckpointError(f"{what} is {saved}, not in 0..{limit - 1}")
    return value.astype(np.int64)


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
