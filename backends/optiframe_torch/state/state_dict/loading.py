"""Checks a state dict before torch loads it, and shields its entries from torch.

torch matches state by position, casts slots to the parameter's dtype, and shares their memory with
the dict.
"""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from optiframe.errors import CheckpointError
from optiframe.plan.plan import IN_A_ROW, OPTIONAL_SLOTS, TALLIES, Plan
from optiframe.spec import Spec
from optiframe.state import compact, progress, resuming
from optiframe.upgrade import roles
from optiframe_torch import upgrade
from optiframe_torch.counts.entries import columns_of
from optiframe_torch.counts.run_counters import RUN, counters_in, is_counter
from optiframe_torch.slots import recode, slot_dtype, slot_shape
from optiframe_torch.state import stock_state
from optiframe_torch.state.modes import TRAINING
from optiframe_torch.state.param_groups.groups import Groups
from optiframe_torch.state.param_groups.options import Group
from optiframe_torch.state.state_dict import stock
from optiframe_torch.state.state_dict.notes import (
    STAMP,
    WRITTEN,
    Notes,
    checked_version,
    count_codes,
    live_keys,
)
from optiframe_torch.state.state_dict.resuming import Resume, has_spec
from optiframe_torch.state.storage import TorchStorage

NEEDS_PINS, OLD_BASES = "needs_pins", "old_bases"


@dataclasses.dataclass
class Shielded:
    """Hides an entry from torch's casts, since torch leaves objects of unknown type untouched."""

    entry: dict[str, Any]


def prepare(saved: Mapping[str, Any], groups: Sequence[Group], storage: TorchStorage) -> Any:
    """`saved`, checked and put in the order of `groups`. The result has three more keys of ours."""
    spec, saved_groups = storage.plan.spec, _matched(saved["param_groups"], groups)
    keys = [key for group in saved_groups for key in group["params"]]
    entries = [_without_blanks(saved["state"].get(key) or {}) for key in keys]
    notes, theirs = Notes.of(saved_groups[0]), None
    entries = list(map(_with_counters_as_dict, entries))
    if stock.is_stock(saved_groups[0], entries):
        theirs = stock.StockStateDict(saved_groups[0], entries, storage)
        saved_groups = [*map(theirs.group, saved_groups, groups)]
    version = min(checked_version(group, spec) for group in saved_groups)
    spare = [group.pop(RUN) for group in saved_groups if RUN in group]
    written = saved_groups[0].get(WRITTEN)
    for group in saved_groups:
        group.pop(stock_state.MUON_SCALE, None)
        group.update(live_keys(spec))
    try:
        kind = Resume if has_spec(written) else upgrade.ResumeWithoutSpec
        resume = None if theirs else kind(spec, storage.groups, written)
        if resume:
            resume.settle(saved_groups, groups)
        for group in saved_groups:
            storage.groups.options.complete(group)
        reader = Groups(spec, storage.members)
        reader.dtypes, reader.first = storage.groups.dtypes, storage.groups.first
        reader.flags = storage.groups.flags
        needs_pins = roles.need_pins(version, notes.is_pinned and not theirs)
        infos = roles.for_state(spec, storage.plan.described, needs_pins)
        reader.restore(resume.written() if resume else storage.groups.saved())
        plan = reader.plan(saved_groups, infos)
    except CheckpointError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        if theirs:
            raise CheckpointError(f"the spec cannot take {error} {stock.AFRESH}") from error
        raise CheckpointError(f"the saved param groups are damaged: {error}") from error

    if theirs:
        entries = theirs.entries(plan, entries, notes)
    elif resume:
        _require_saved_codes(entries, notes, resume.saved.get("spec"), spec)
    entries = upgrade.entries(plan, entries, version)
    _check_counts(plan, entries, spare, storage)
    for entry in entries:
        if RUN in entry:
            entry[RUN] = {IN_A_ROW: notes.skips_in_a_row} | entry[RUN]
    if TRAINING in notes.others and not any(TRAINING in entry for entry in entries):
        raise CheckpointError(
            f"this state was saved after optimizer.eval(), but its {TRAINING} were not read. With "
            "torch.distributed.checkpoint, take a step and call eval() before get_state_dict."
        )
    if isinstance(resume, upgrade.ResumeWithoutSpec):
        resume.drop_slots_of_frozen(plan, entries, notes)
    listed = {key for group in saved["param_groups"] for key in group["params"]}
    state = {key: x for key, x in saved["state"].items() if key not in listed} | {
        key: Shielded(_checked_entry(plan, index, entries[index], notes, storage))
        for index, key in enumerate(keys)
        if entries[index]
    }
    if theirs:
        theirs.warn_of_settings()
    if resume:
        resume.announce()
    ours = {WRITTEN: reader.saved(), NEEDS_PINS: needs_pins, OLD_BASES: resume and resume.old_bases}
    return {"state": state, "param_groups": saved_groups, **ours}


def _with_counters_as_dict(entry: dict[str, Any]) -> dict[str, Any]:
    if not any(map(is_counter, entry)):
        return entry
    return {key: x for key, x in entry.items() if not is_counter(key)} | {RUN: counters_in(entry)}


def _matched(saved: Sequence[Group], groups: Sequence[Group]) -> list[Group]:
    """Copies of the saved groups, each with its parameters once, in the order of ours."""
    copies = [dict(group) for group in saved]
    for group in copies:
        names = dict(zip(group["params"][::-1], group.get("param_names", ())[::-1], strict=False))
        if len(distinct := [*dict.fromkeys(group["params"])]) < len(group["params"]):
            group["params"] = distinct
            if names:
                group["param_names"] = [*map(names.get, distinct)]
    sizes = [[len(group["params"]) for group in each] for each in (copies, groups)]
    if sizes[0] != sizes[1]:
        is_regrouped = sum(sizes[0]) == sum(sizes[1]) and STAMP not in copies[0]
        raise CheckpointError(
            f"the saved groups hold {sizes[0]} parameters, but these hold {sizes[1]}. "
            + (stock.OTHER_GROUPS if is_regrouped else "Build this optimizer as that one was.")
        )
    for theirs, ours in zip(copies, groups, strict=True):
        _reorder(theirs, ours)
    return copies


def _without_blanks(entry: Mapping[str, Any]) -> dict[str, Any]:
    """A flattened state dict has `{}` for what it lacks, and torch's SGD once had None."""
    return {n: x for n, x in entry.items() if x is not None and not (type(x) is dict and not x)}


def _check_counts(
    plan: Plan, entries: list[dict[str, Any]], spare: Sequence[Any], storage: TorchStorage
) -> None:
    if any(entries) and not any(RUN in entry for entry in entries):
        if not spare:
            raise CheckpointError("the saved state has slots but no step counter")
        entries[0] = entries[0] | {RUN: spare[0]}
    try:
        columns_of(plan, entries, storage.lead)
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"the saved state is damaged: {error}") from error


def _require_saved_codes(entries: list[Any], notes: Notes, saved: Any, spec: Spec) -> None:
    """A partial load by torch.distributed.checkpoint keeps fresh slots where the names differ."""
    theirs = resuming.state_precisions(saved)
    if theirs != resuming.state_precisions(resuming.summary(spec)):
        expected = notes.codes if any(state == "8bit" for _, state in theirs) else 0
        if expected not in (None, count_codes(entries)):
            raise CheckpointError(compact.OTHER_PRECISION)


def _checked_entry(
    plan: Plan, index: int, saved: dict[str, Any], notes: Notes, storage: TorchStorage
) -> dict[str, Any]:
    declared, name, param = plan.slots(index), plan.infos[index].name, storage.params[index]
    saved = {n: x for n, x in saved.items() if n in declared or n not in OPTIONAL_SLOTS}
    recode(plan, index, param, saved, storage.members)
    others = {*notes.others} - declared.keys()
    held = [n for n in saved if n not in (RUN, *TALLIES, *plan.first_tallies(index), *others)]
    if held and set(held) - {*OPTIONAL_SLOTS} != set(plan.required_slots(index)):
        raise CheckpointError(
            f"{name} was saved with the slots {held}, but this spec keeps {list(declared)}"
        )
    if notes.has_stored_factors and not storage.members:
        saved = saved | stock_state.turned_factors(saved, plan.infos[index], to_stock=False)
    entry = {
        n: x.detach().clone() if isinstance(x, Tensor) else copy.copy(x) for n, x in saved.items()
    }
    for tally in entry.keys() & plan.first_tallies(index):
        if not getattr(entry[tally], "is_meta", False):
            entry[tally] = progress.to_python(entry[tally])
    for slot in held:
        shape = slot_shape(declared[slot], param, storage.members)
        if not isinstance(entry[slot], Tensor) or entry[slot].shape != shape:
            found = tuple(getattr(entry[slot], "shape", ()))
            raise CheckpointError(
                f"the {slot} of {name} was saved with shape {found}, but here it has {shape}"
            )
        entry[slot] = entry[slot].to(param.device, slot_dtype(declared[slot], param))
    for other in others & entry.keys():
        if isinstance(entry[other], Tensor):
            entry[other] = entry[other].to(param.device)
    return entry


def _reorder(saved: Group, group: Group) -> None:
    """Match by name where both sides have the same names. Renamed models keep their order."""
    theirs, ours = saved.pop("param_names", ()), group.get("param_names", ())
    if len(theirs) != len(saved["params"]) or len(ours) != len(group["params"]):
        return
    if sorted(theirs) == sorted(ours) and len(set(ours)) == len(ours):
        by_name = dict(zip(theirs, saved["params"], strict=True))
        saved["params"] = [by_name[name] for name in ours]
    elif not all(
        a.split(".")[-1] == b.split(".")[-1] and (a == b or a not in ours)
        for a, b in zip(theirs, ours, strict=True)
    ):
        raise CheckpointError(
            f"the saved parameters {sorted(set(theirs) - set(ours))} "
            f"do not match {sorted(set(ours) - set(theirs))}"
        )
