"""Written settings in the portable state. The rate keeps the key that format 1 gave it."""

import warnings
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np

from optiframe.base.fields import plain
from optiframe.errors import CheckpointError, OptiframeWarning, SpecError
from optiframe.plan.plan import Plan
from optiframe.rules import Rule
from optiframe.state import hyperparams
from optiframe.state.storage import Storage
from optiframe.state.written import Settings, as_data

Entry = Mapping[str, Any]


def exported(plan: Plan, settings: Settings, scheduler_start: float | None) -> dict[str, Any]:
    """The settings as saved: once for the state, and per parameter if there are several groups."""
    data = as_data(settings)
    rate = data.pop("lr", plan.nominal_lr)
    unwritten = np.all(np.float32(rate) == np.float32(plan.nominal_lr))
    entry = {"written_lr": None if unwritten else rate, "hyperparams": data}
    if scheduler_start:
        entry["scheduler"] = {"start": scheduler_start, "rate": rate}
    return entry


def host_options(ours: Rule, spec: Rule) -> dict[str, Any]:
    """The flags and modes in which a host group's rule departs from the spec's."""
    names = (name for name in spec.__struct_fields__ if name not in spec.slot_switches)
    return {n: plain(getattr(ours, n)) for n in names if getattr(ours, n) != getattr(spec, n)}


def imported(
    storage: Storage, saved: Entry, entries: Sequence[Entry], changed: Set[str]
) -> list[Settings]:
    """Each host group gets the settings of its parameters. Groups keep their ratios to one rate.

    A setting that has `changed` in the spec goes back to the value that its group was made with.
    """
    plan, old = storage.plan, storage.read_settings()
    try:
        if any("written_lr" in entry for entry in entries):
            every = _by_group(storage, saved, entries)
        elif len(old) > 1:
            every = _for_all_groups(storage, saved)
        else:
            every = [_read(storage, saved, old[0])]
        every = hyperparams.without(every, storage.first_settings(), changed)
        return hyperparams.checked(plan, every, storage.members)
    except SpecError as error:
        raise CheckpointError(f"a saved setting does not fit: {error}") from None


def follow_schedulers(
    storage: Storage, saved: Entry, entries: Sequence[Entry], every: Sequence[Settings]
) -> dict[int, float]:
    """Under a new rate, put into `every` the same share of each scheduler's new starting rate.

    The result has the saved starting rates of those groups.
    """
    a_member_of = dict(zip(storage.plan.host_group_of, entries, strict=True))
    old_starts = {}
    for group, start in storage.scheduler_starts().items():
        entry = a_member_of.get(group, {})
        if then := (entry if "written_lr" in entry else saved).get("scheduler"):
            rate = np.multiply(then["rate"], start / then["start"]).tolist()
            every[group].update(_read(storage, {"written_lr": rate}, {}))
            old_starts[group] = then["start"]
    return old_starts


def _read(storage: Storage, saved: Entry, old: Settings) -> Settings:
    """Format 1 saved the rate alone, so there the other settings stay as they are."""
    plan, rate = storage.plan, saved["written_lr"]
    data = dict(saved.get("hyperparams", {key: x for key, x in old.items() if key != "lr"}))
    try:
        if rate is not None:
            data |= hyperparams.parse(plan, {"lr": rate}, storage.members)
    except SpecError:
        raise CheckpointError(f"the saved rate is {rate!r}") from None
    return hyperparams.parse_saved(plan, data, storage.members)


def _for_all_groups(storage: Storage, saved: Entry) -> list[Settings]:
    """Load one set of settings into all groups. They keep any difference that it does not write."""
    new, (first, *rest) = _read(storage, saved, {}), storage.read_settings()
    common = [key for key in first if all(each.get(key) == first[key] for each in rest)]
    stale = {*common} - {"lr", *new} if "hyperparams" in saved else set()
    every = hyperparams.spread(storage, {"lr": storage.plan.nominal_lr} | new)
    return [{key: x for key, x in each.items() if key not in stale} for each in every]


def _by_group(storage: Storage, saved: Entry, entries: Sequence[Entry]) -> list[Settings]:
    plan, every = storage.plan, storage.read_settings()
    found: dict[int, list[tuple[Settings, bool]]] = {}
    for entry, group, cohort in zip(entries, plan.host_group_of, plan.cohort_of, strict=True):
        settings = _read(storage, entry if "written_lr" in entry else saved, every[group])
        found.setdefault(group, []).append((settings, bool(cohort and cohort.decay)))
    for group, pairs in found.items():
        every[group] = {}
        for key in sorted({key for settings, _ in pairs for key in settings}):
            concerned = [each for each, decays in pairs if decays or key != "weight_decay"]
            every[group] |= _one_of(plan, key, concerned or [each for each, _ in pairs])
    return every


def _one_of(plan: Plan, key: str, candidates: Sequence[Settings]) -> Settings:
    """A group's value: the first rate, or for another key the spec's if any parameter had it."""
    unwritten = [each for each in candidates if key != "lr" and key not in each]
    chosen = (unwritten or candidates)[0]
    value, *values = (each.get(key, plan.nominals[key]) for each in (chosen, *candidates))
    if any(np.any(other != value) for other in values):
        what = "rates" if key == "lr" else f"values of {key}"
        warnings.warn(
            f"parameters that were saved with the {what} {np.unique(values).tolist()} "
            f"share one {'rate' if key == 'lr' else 'value'} here, and go on at "
            f"{value}. To keep them apart, give the spec groups.",
            OptiframeWarning,
            stacklevel=2,
        )
    return {key: value} if key in chosen else {}


def of_member(saved: Entry, member: int) -> dict[str, Any]:
    def one(value: Any) -> Any:
        return value[member] if isinstance(value, list) else value

    settings = {key: one(value) for key, value in saved["hyperparams"].items()}
    return {"written_lr": one(saved["written_lr"]), "hyperparams": settings}
