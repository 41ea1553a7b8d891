"""An optimizer's state as plain data that does not depend on the framework.

Slots are keyed by parameter name and held in the canonical layout.

- `params/<name>/slots/<slot>`: the slots, with `slow`, `average` and what the rule carries, in at
  least float32. A slot that `precision.state` makes compact is uint16, with the bits of bfloat16
  numbers. A compensated weight's `weight_remainder` is int16, and `remainder_of` names the
  weight's dtype.
- `params/<name>/weight_sample`: the sample of `state.replacement`, if the parameter keeps one.
- `params/<name>/value` and `statistics/<layer>/mean`, `var`, `count`: the parameters and batch
  norm's statistics, if asked for; bfloat16 as float32. With them come `frozen`,
  `frozen_statistics`, `buffers` and `random`, the rest of the model; see `untrained`.
- `surroundings`: the arrays of an optax state that are not ours.
- Plain data: the format, whether the roles are pinned, the spec (null if it has a Python callable)
  and its `summary`, the run's counters, the written settings, and each parameter's rule, role,
  layout, counts, and its group's settings and `options`. With the settings go `first_lr`, the
  rate that the group was made with, and under a torch scheduler its `start` and current `rate`.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from optiframe.backend import Driver
from optiframe.base import interrupts, versions
from optiframe.base.fields import plain
from optiframe.base.ops import NUMPY
from optiframe.checkpoint import (
    buffer_averages,
    entries,
    samples,
    settings,
    surroundings,
    untrained,
)
from optiframe.checkpoint.fitting import Entry, Fitting, form
from optiframe.checkpoint.flattening import Alike, Flatten
from optiframe.checkpoint.names import Checked, Names, read_names, respelled, spelled
from optiframe.errors import CheckpointError, SpecError
from optiframe.params import ParamInfo
from optiframe.plan import treatment
from optiframe.plan.plan import SAMPLE, Plan
from optiframe.spec import Spec, probing
from optiframe.state import buffers, compact, life, resuming
from optiframe.upgrade import roles
from optiframe.upgrade import state as earlier


def export_state(
    driver: Driver, backend: str, with_params: bool = False, of_model: Sequence[ParamInfo] = ()
) -> dict[str, Any]:
    """Export the state. A caller with better names and layouts passes them as `of_model`."""
    storage = driver.storage
    if with_params:
        life.require_training_weights(storage, "params=True")
    plan, snapshot, lead = storage.plan, life.snapshot(storage), storage.lead
    written = settings.exported(storage)
    options = [settings.host_options(rule.options, plan.spec.rule) for rule in plan.host_rules]
    params: dict[str, dict[str, Any]] = {}
    every = list(snapshot.slots)
    arrays, infos = storage.read_params() if with_params else [], _in_file(plan, of_model)
    for index, info in infos.items():
        cohort, slots = plan.cohort_of[index], every[index]
        tallies = snapshot.tallies[index].items()
        sample = samples.exported(plan, index, info, slots.pop(SAMPLE, None))
        for name, slot in plan.declared(index).items():
            if slot.shape is None:
                slots[name] = info.to_canonical(NUMPY, slots[name], lead)
        entry = params[info.name] = {
            "rule": cohort and cohort.rule.name,
            **form(info),
            "counts": {name: x.tolist() for name, x in tallies if x.dtype.kind == "i"},
            "slots": slots | {name: x for name, x in tallies if x.dtype.kind == "f"},
            **sample,
        }
        if half := plan.compensated(index):
            entry["remainder_of"] = half.name
        group = plan.host_group_of[index]
        if options[group]:
            entry["options"] = copy.deepcopy(options[group])
        if len(written) > 1:
            entry |= copy.deepcopy(written[group])
        if with_params:
            entry["value"] = info.to_canonical(NUMPY, storage.to_numpy(arrays[index]), lead)
    saved: dict[str, Any] = {
        "format": versions.STATE_FORMAT,
        "is_pinned": plan.is_pinned,
        "backend": backend,
        "spec": _spec_data(plan.spec),
        "summary": resuming.summary(plan.spec),
        **written[0],
        "counters": {name: x.tolist() for name, x in snapshot.counters.items()},
        "params": params,
    }
    if used := driver.order_of_use():
        saved["order_of_use"] = list(used)
    saved |= surroundings.exported(driver, with_params) | buffer_averages.exported(storage)
    return saved | (untrained.exported(driver, infos.values()) if with_params else {})


def as_in_file(spec: Spec, of_model: Sequence[ParamInfo], is_pinned: bool) -> list[ParamInfo]:
    """A model's parameters, in the roles and layouts that a file with this `is_pinned` has."""
    return treatment.resolved(spec, roles.pinned(of_model) if is_pinned else of_model)


def _in_file(plan: Plan, of_model: Sequence[ParamInfo]) -> dict[int, ParamInfo]:
    """The parameters as a file describes them, by their index in the plan."""
    infos = plan.infos
    if of_model:
        known = as_in_file(plan.spec, of_model, plan.is_pinned)
        infos = [_better_known(plan, index, info) for index, info in enumerate(known)]
    return {index: info for index, info in enumerate(infos) if not info.is_statistic}


def _better_known(plan: Plan, index: int, known: ParamInfo) -> ParamInfo:
    """Return `known`, but keep the layout that the optimizer used if the slots depend on it."""
    used, cohort = plan.infos[index], plan.cohort_of[index]
    if cohort is None:
        return known
    with_slots = (x for x in cohort.stages if treatment.declared_slots(x, used))
    every: list[Any] = [cohort.rule, *with_slots]
    if not (parts := [x for x in every if x.canonical]):
        return known
    if used.axes != known.axes:
        raise CheckpointError(
            f"{probing.name_of(parts[0])} depends on the layout of {known.name}, which this "
            "optimizer was not told. Build it from the model."
        )
    return dataclasses.replace(known, canonical_shape=used.canonical_shape, stacked=used.stacked)


def of_member(saved: Mapping[str, Any], member: int) -> dict[str, Any]:
    """One member's state as that of a single model, taken from an ensemble's state."""

    def one(values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value[member] for name, value in values.items()}

    params = {
        name: entry
        | {"counts": one(entry["counts"]), "slots": one(entry["slots"])}
        | ({SAMPLE: entry[SAMPLE][member]} if SAMPLE in entry else {})
        for name, entry in saved["params"].items()
    }
    changed = {"counters": one(saved["counters"]), "params": params}
    if buffer_averages.KEY in saved:
        averages = saved[buffer_averages.KEY].items()
        changed[buffer_averages.KEY] = {name: x[member, ...] for name, x in averages}
    return {**saved, **changed, **settings.of_member(saved, member)}


def _spec_data(spec: Spec) -> dict[str, Any] | None:
    try:
        return spec.to_dict()
    except SpecError:  # The spec holds a Python callable.
        return None


def import_state(
    driver: Driver,
    backend: str,
    saved: Mapping[str, Any],
    names: Names | None = None,
    flatten: Flatten | None = None,
    of_model: Sequence[ParamInfo] = (),
    strict: bool = True,
    statistics_follow: bool = False,
) -> None:
    """Load a state. Slots are read twice, to check and to write, and never all held at once.

    `strict` and `statistics_follow` are passed on to `untrained.Move`.
    """
    storage, lead = driver.storage, driver.storage.lead
    life.require_training_weights(storage, "loading")
    given = read_names(names)
    _refuse_torchs(saved)
    with _as_state_dict():
        saved, plan = earlier.portable(saved), storage.plan
        if (is_pinned := saved["is_pinned"]) != plan.is_pinned:
            plan = plan.redescribed((roles.pinned if is_pinned else roles.unpinned)(plan.described))
        _same_members(np.shape(saved["counters"]["step"]), lead)
        infos = _in_file(plan, of_model)
        if isinstance(given, Checked):
            here = {info.name for info in infos.values()}
            if flatten is None and given.flatten is not None:
                flatten = Alike({spelled(name, here): x for name, x in given.flatten.items()})
            given = respelled(given, saved["params"], here)
        rest = untrained.Move(
            saved, driver, backend, infos.values(), given, strict, statistics_follow
        )
        has_values = rest.has_values
        fitting = Fitting(
            rest.entries(samples.with_marks(saved["params"], lead)),
            rest.infos(infos.values()),
            (saved["backend"], backend),
            lead,
            rest.with_their_layers(given),
            flatten,
            (saved.get("order_of_use", ()), driver.order_of_use()),
        )
        order = fitting.in_reading_order(infos)
        whole = {here: saved["params"].get(x, {}) for x, here in fitting.whole_pairs().items()}

        def read(index: int) -> entries.Read:
            if "rule" not in fitting.plain_data(infos[index].name):
                return entries.fresh(plan, index, untrained.stored_value(fitting, infos[index]))
            declared = plan.declared(index).items()
            factors = {name for name, x in declared if x.shape is not None and name != SAMPLE}
            entry = fitting.entry(infos[index].name, factors, plan.first_tallies(index))
            sample = whole.get(infos[index].name, {}).get(SAMPLE)
            return entries.read(plan, index, infos[index], entry, lead, has_values, sample)

        tallies = {index: read(index).tallies for index in order}
        counters = entries.counters(plan, saved["counters"], lead)
        moved, every = rest.values(fitting), range(len(plan.infos))
        others = [fitting.plain_data(infos[at].name) if at in infos else {} for at in every]
        changes = _spec_changes(saved, plan.spec)
        of_groups = _host_option_changes(plan, others)
        written = settings.imported(storage, saved, others, changes.settings)
        of_rates, old_starts = settings.take_new_rates(
            storage, saved, others, changes.settings, written, saved["backend"] != backend
        )
        around = surroundings.imported(saved, driver, changes.settings)
        averages = buffer_averages.imported(
            storage, saved, fitting.whole_pairs(), saved["backend"] == backend
        )
    rest.warn()
    resuming.announce({**of_groups, **of_rates, **changes.sentences})

    def write() -> None:
        roles.take(storage, is_pinned)
        values = {}
        for index in order:
            found = read(index)
            storage.write_slots(index, compact.to_store(plan.codes(index), found.slots))
            values[index] = found.value
        if has_values:  # `pop` frees each value once it is written.
            values |= {at: x for at, x in enumerate(storage.read_params()) if at not in values}
            storage.write_params(map(values.pop, every))
            driver.write_untrained(moved)
        counts = [tallies.get(at, {}) for at in every]
        life.restore(storage, life.Snapshot(counters, [{} for _ in every], counts))
        buffers.restore(storage, averages)
        storage.write_settings(written)
        storage.rebase_schedulers(old_starts)
        driver.surroundings = around

    with storage.lock:
        life.wait_for_training_weights(storage, "loading")
        interrupts.completed(write)


def _refuse_torchs(saved: Any) -> None:
    if isinstance(saved, Mapping) and "param_groups" in saved:
        raise CheckpointError(
            "this is a torch optimizer's state dict: load it into that optimizer (ours is "
            "`.native`), and if it is a stock one, pass it to `adopt`"
        )


@contextlib.contextmanager
def _as_state_dict() -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"this is not an optiframe state dict: {error!r}") from error


def _spec_changes(saved: Mapping[str, Any], spec: Spec) -> resuming.Changes:
    """Compare the specs. Parsing the saved one, where possible, fills in keys newer than it."""
    summary = saved.get("summary")
    if saved["spec"] is not None:
        with contextlib.suppress(SpecError):
            summary = resuming.summary(Spec(dict(saved["spec"])))
            stated = {key: x for key, x in summary["options"].items() if key in saved["spec"]}
            summary["options"] = stated
    return resuming.changes(summary, spec) if summary else resuming.Changes()


def _host_option_changes(plan: Plan, saved: Sequence[Entry]) -> dict[str, str]:
    """A sentence for each host group flag that differs from the saved one. Loading keeps ours."""
    changes = {}
    for info, group, entry in zip(plan.infos, plan.host_group_of, saved, strict=True):
        for key, theirs in entry.get("options", {}).items():
            if (ours := plain(getattr(plan.host_rules[group].options, key, theirs))) != theirs:
                changes[key] = resuming.sentence(key, f"{theirs} in the group of {info.name}", ours)
    resuming.require_same_meaning(changes)
    return changes


def _same_members(saved: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if saved != expected:
        theirs, ours = (f"{x[0]} members" if x else "a single model" for x in (saved, expected))
        raise CheckpointError(f"the state is that of {theirs}, but this optimizer has {ours}")
