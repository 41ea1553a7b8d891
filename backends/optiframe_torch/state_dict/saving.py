"""Turning what torch gathers into plain data, which the stock optimizer of the rule loads too."""

import dataclasses
from typing import Any

import numpy as np
import torch

from optiframe.chain import progress
from optiframe.chain.plan import REMAINDER, TALLIES
from optiframe.checkpoint import migrations
from optiframe_torch.interop import stock_state
from optiframe_torch.state_dict.notes import STAMP, WRITTEN, Notes, stamp
from optiframe_torch.step.entries import RUN, holder
from optiframe_torch.step.param_groups.scheduled import hidden
from optiframe_torch.step.slots import fitted_slots
from optiframe_torch.step.storage import TorchStorage


def as_plain_data(saved: dict[str, Any], storage: TorchStorage) -> None:
    """Fit it for `weights_only`."""
    plan, groups, indices = storage.plan, saved["param_groups"], range(len(storage.params))
    # A shard's state dict is put back entry by entry, without `load_state_dict`.
    notes = Notes([], "foreach" in groups[0], has_stored_factors=not storage.peers)
    state = {key: x for key, x in saved["state"].items() if key not in indices}
    if any(map(saved["state"].get, indices)):
        counters = {
            name: x if getattr(x, "is_meta", False) else _plain(progress.to_python(x))
            for name, x in storage.read_counters().items()
        }
        holders = indices if storage.peers else [holder(storage.params)]
        for index, param in enumerate(storage.params):
            entry = _entry(storage, index, saved["state"][index], index in holders, notes)
            if storage.members is None and not plan.spec.groups:
                rate = groups[plan.host_group_of[index]]["lr"]
                entry = stock_state.with_first_rate(entry, plan.spec.rule, rate)
            if index in holders:
                entry[RUN] = dict(counters)
            if entry or param.requires_grad:  # torch.distributed.checkpoint asks for all of those.
                state[index] = entry
        groups[0][RUN] = counters  # For hosts that drop the holder's entry.
    saved["state"] = state
    for group in groups:
        group.update({name: _plain(hidden(value)) for name, value in group.items()})
        group.update(stock_state.further_keys(group, plan.spec.rule))
        # In each group, since some hosts keep only `state` and `param_groups`.
        group.update({STAMP: stamp(migrations.format_of(plan), plan.spec.name), WRITTEN: None})
    groups[0][WRITTEN] = storage.groups.saved(notes=dataclasses.asdict(notes))


def _entry(
    storage: TorchStorage, index: int, live: dict[str, Any], is_needed: bool, notes: Notes
) -> dict[str, Any]:
    """A stock optimizer takes an entry that is not empty to have all slots."""
    plan, param = storage.plan, storage.params[index]
    first, declared, cohort = plan.first_tallies(index), plan.slots(index), plan.cohort_of[index]
    ours = {RUN, REMAINDER, *TALLIES, *first, *declared, *storage.slot_names}
    others = {name: x for name, x in live.items() if name not in ours}
    slots = {name: x for name, x in live.items() if name in declared and x is not None}
    tallies = {name: live[name].clone() for name in first}
    notes.others = [*dict.fromkeys([*notes.others, *others])]
    is_idle = (not x.is_meta and (x == first[name]).all() for name, x in tallies.items())
    if not slots and (declared or cohort is None) and all(is_idle):
        if not (is_needed or others):
            return {}
        if cohort and not getattr(cohort.rule, "dampening", 0):  # Which a first update is spared.
            slots = fitted_slots(plan, index, param, {}, storage.members)
    if storage.lends_averages and "average" in slots:
        slots["average"] = slots["average"].clone()
    if notes.has_stored_factors and not storage.members:
        slots |= stock_state.turned_factors(slots, plan.infos[index], to_stock=True)
    return tallies | slots | others


def _plain(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_plain, value))
    if isinstance(value, np.ndarray):
        return torch.tensor(value)
    return value.item() if isinstance(value, np.generic) else value
