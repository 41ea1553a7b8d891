"""Turning what torch gathers into plain data, which the stock optimizer of the rule loads too."""

import dataclasses
import weakref
from typing import Any

import numpy as np
import torch

from optiframe.plan.plan import IN_A_ROW, OPTIONAL_SLOTS, TALLIES, Plan
from optiframe.state import progress, resuming
from optiframe.upgrade import migrations
from optiframe_torch.state import stock_state
from optiframe_torch.state.modes import TRAINING
from optiframe_torch.state.param_groups.scheduled import hidden
from optiframe_torch.state.state_dict.notes import STAMP, WRITTEN, Notes, stamp
from optiframe_torch.state.storage import TorchStorage
from optiframe_torch.step.run_counters import RUN, is_counter
from optiframe_torch.step.slots import fitted_slots


def as_plain_data(saved: dict[str, Any], storage: TorchStorage) -> None:
    """Fit it for `weights_only`. The tensors stay those of `state`, as with a stock optimizer."""
    plan, groups, indices = storage.plan, saved["param_groups"], range(len(storage.params))
    # A shard's state dict is put back entry by entry, without `load_state_dict`.
    notes = Notes([], "foreach" in groups[0], has_stored_factors=not storage.peers)
    state = {key: x for key, x in saved["state"].items() if key not in indices}
    storage.saved_averages = [x for x in storage.saved_averages if x() is not None]
    if any(map(saved["state"].get, indices)):
        counters = {
            name: x if getattr(x, "is_meta", False) else _plain(progress.to_python(x))
            for name, x in storage.read_counters().items()
        }
        if not getattr(skips := counters.pop(IN_A_ROW), "is_meta", False):
            notes.skips_in_a_row = np.asarray(skips).tolist()
        entries = [saved["state"][index] for index in indices]
        shown = {key: x for entry in entries for key, x in entry.items() if is_counter(key)}
        training = {id(x.param): x.weights for x in storage.kept if storage.swapped_by}
        for index, (param, live) in enumerate(zip(storage.params, entries, strict=True)):
            is_holder = bool(storage.peers) or any(map(is_counter, live))
            if id(param) in training and plan.cohort_of[index] and param.requires_grad:
                live = live | {TRAINING: training[id(param)]}  # The model's has the average.
            entry = _entry(storage, plan, index, live, is_holder, notes)
            if storage.members is None and not plan.spec.groups:
                rate = groups[plan.host_group_of[index]]["lr"]
                entry = stock_state.with_first_rate(entry, plan.spec.rule, rate)
            if is_holder:
                entry |= shown
            if entry or param.requires_grad:  # torch.distributed.checkpoint asks for all of those.
                state[index] = entry
        groups[0][RUN] = counters  # For hosts that drop the holder's entry.
    saved["state"] = state
    for group in groups:
        group.update({name: _plain(hidden(value)) for name, value in group.items()})
        group.update(stock_state.further_keys(group, plan.spec.rule))
        # In each group, since some hosts keep only `state` and `param_groups`.
        group.update({STAMP: stamp(migrations.format_of(plan), plan.spec.name), WRITTEN: None})
    groups[0][WRITTEN] = storage.groups.saved(
        notes=dataclasses.asdict(notes), spec=resuming.summary(plan.spec)
    )


def _entry(
    storage: TorchStorage,
    plan: Plan,
    index: int,
    live: dict[str, Any],
    is_needed: bool,
    notes: Notes,
) -> dict[str, Any]:
    """A stock optimizer takes an entry that is not empty to have all slots."""
    param = storage.params[index]
    first, declared, cohort = plan.first_tallies(index), plan.slots(index), plan.cohort_of[index]
    ours = {*OPTIONAL_SLOTS, *TALLIES, *first, *declared, *storage.slot_names}
    others = {name: x for name, x in live.items() if name not in ours and not is_counter(name)}
    slots = {name: x for name, x in live.items() if name in declared and x is not None}
    tallies = {name: live[name] for name in first}
    notes.others = [*dict.fromkeys([*notes.others, *others])]
    is_idle = (not x.is_meta and (x == first[name]).all() for name, x in tallies.items())
    if not slots and (declared or cohort is None) and all(is_idle):
        if not (is_needed or others):
            return {}
        if cohort and not getattr(cohort.rule, "dampening", 0):  # Which a first update is spared.
            slots = fitted_slots(plan, index, param, {}, storage.members)
    if storage.lends_averages and "average" in slots:
        slots["average"] = slots["average"].detach()  # A load moves it out of its own way.
        storage.saved_averages.append(weakref.ref(slots["average"]))
    if notes.has_stored_factors and not storage.members:
        slots |= stock_state.turned_factors(slots, plan.infos[index], to_stock=True)
    return tallies | slots | others


def _plain(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_plain, value))
    if isinstance(value, np.ndarray):
        return torch.tensor(value)
    return value.item() if isinstance(value, np.generic) else value
