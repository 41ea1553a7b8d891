"""Written settings in the portable state. The rate keeps the key that format 1 gave it."""

import warnings
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np

from optiframe.base.fields import plain
from optiframe.errors import CheckpointError, OptiframeWarning, SpecError
from optiframe.plan.plan import Plan
from optiframe.rules import Rule
from optiframe.state import hyperparams, resuming
from optiframe.state.storage import Storage
from optiframe.state.written import Settings, as_data

Entry = Mapping[str, Any]


def exported(storage: Storage) -> list[dict[str, Any]]:
    """Each host group's settings as saved. With several groups, each parameter gets its group's."""
    nominal, starts, entries = storage.plan.nominal_lr, storage.scheduler_starts(), []
    pairs = zip(storage.read_settings(), storage.first_settings(), strict=True)
    for group, (data, first) in enumerate(map(as_data, pair) for pair in pairs):
        rate = data.pop("lr", nominal)
        unwritten = np.all(np.float32(rate) == np.float32(nominal))
        entry = {"written_lr": None if unwritten else rate, "hyperparams": data}
        entry["first_lr"] = first.get("lr", nominal)
        if starts.get(group):
            entry["scheduler"] = {"start": starts[group], "rate": rate}
        entries.append(entry)
    return entries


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


def take_new_rates(
    storage: Storage,
    saved: Entry,
    entries: Sequence[Entry],
    changed: Set[str],
    every: Sequence[Settings],
    is_port: bool,
) -> tuple[dict[str, str], dict[int, float]]:
    """Put into `every` the rates of the groups that start from another rate than the saved ones.

    The new rate is the spec's, or one that the group was made with. Under a host's scheduler, the
    group goes on from the same share of it. The result has a sentence for each rate of a group's
    own, and the saved schedulers' starting rates.

    A port keeps a saved group's own rate, since other frameworks have no groups to give it in.
    """
    starts, sentences, old_starts = storage.scheduler_starts(), {}, {}
    has_groups = any("written_lr" in entry for entry in entries)
    unstated = None if is_port or "lr" in changed else storage.plan.nominal_lr
    of_group = dict(zip(storage.plan.host_group_of[::-1], entries[::-1], strict=True))
    for group, first in enumerate(map(as_data, storage.first_settings())):
        then = of_group[group] if "written_lr" in of_group.get(group, {}) else saved
        was, now = then.get("first_lr"), first.get("lr", unstated)
        is_comparable = has_groups == (len(every) > 1) and None not in (was, now)
        if is_comparable and np.any(np.float32(was) != np.float32(now)):
            key = f"param_groups[{group}].lr" if has_groups else "lr"
            sentences[key] = resuming.sentence(key, was, now)
            every[group].update(_read(storage, {"written_lr": now}, {}))
        elif "lr" not in changed:
            continue
        if group in starts and (scheduler := then.get("scheduler")):
            rate = np.multiply(scheduler["rate"], starts[group] / scheduler["start"]).tolist()
            every[group].update(_read(storage, {"written_lr": rate}, {}))
            old_starts[group] = scheduler["start"]
    return sentences, old_starts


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
