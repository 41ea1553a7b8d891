"""Turning what torch gathers into plain data, which the stock optimizer of the rule loads too."""

import dataclasses
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from optiframe.plan.plan import IN_A_ROW, OPTIONAL_SLOTS, TALLIES, Plan
from optiframe.spec.precision import states_in
from optiframe.state import progress, resuming
from optiframe_torch.counts.entries import Entries
from optiframe_torch.counts.run_counters import RUN, RUN_STEP, is_counter
from optiframe_torch.slots import fitted_slots
from optiframe_torch.state import stock_state
from optiframe_torch.state.modes import TRAINING
from optiframe_torch.state.param_groups.scheduled import hidden
from optiframe_torch.state.state_dict import buffers
from optiframe_torch.state.state_dict.notes import WRITTEN, Notes, count_codes, live_keys
from optiframe_torch.state.storage import TorchStorage

Entry = dict[str, Any]


def as_plain_data(saved: dict[str, Any], storage: TorchStorage, held: Entries) -> None:
    """Make the dict fit for `weights_only`. Its tensors stay those of `state`, as in torch."""
    plan, groups, count = storage.plan, saved["param_groups"], len(storage.params)
    # A shard's state dict is put back entry by entry, without `load_state_dict`.
    notes = Notes([], "foreach" in groups[0], not storage.peers, is_pinned=plan.is_pinned)
    state = saved["state"]
    entries = [state.pop(index, None) for index in range(count)]  # The host's own keys stay.
    storage.saved_averages = [x for x in storage.saved_averages if x() is not None]
    if any(entries):
        counters = {
            name: x if getattr(x, "is_meta", False) else _plain(progress.to_python(x))
            for name, x in held.read_counters().items()
        }
        if not getattr(skips := counters.pop(IN_A_ROW), "is_meta", False):
            notes.skips_in_a_row = np.asarray(skips).tolist()
        state.update(_Saver(storage, plan, held, groups, notes).entries(entries))
        if "8bit" in states_in(plan.spec) and not storage.peers:
            notes.codes = count_codes(map(state.get, range(count)))
        groups[0][RUN] = counters  # For hosts that drop the entry that holds the counters.
    for group in groups:
        group.update({name: _plain(hidden(value)) for name, value in group.items()})
        group.update(stock_state.further_keys(group, plan.spec.rule))
        # Each group gets these, since some hosts keep only `state` and `param_groups`.
        group.update(live_keys(plan.spec))
    groups[0][WRITTEN] = storage.groups.saved(
        notes=dataclasses.asdict(notes), spec=resuming.summary(plan.spec)
    )


class _Saver:
    """Makes the saved entries. A stock optimizer expects all slots in any non-empty entry."""

    def __init__(
        self, storage: TorchStorage, plan: Plan, held: Entries, groups: list[Any], notes: Notes
    ) -> None:
        self._storage, self._plan, self._groups, self._notes = storage, plan, groups, notes
        self._training = {id(x.param): x.weights for x in storage.kept if storage.swapped_by}
        self._ours = {*OPTIONAL_SLOTS, *TALLIES, *plan.first_columns, *storage.slot_names}
        self._is_idle: Any = [False] * len(plan.infos)
        """For each parameter, whether its tallies are still the first ones."""
        if not getattr(held.tallies.array, "is_meta", False):
            same = [x == plan.first_columns[name] for name, x in held.tallies.columns().items()]
            self._is_idle = np.reshape(same, (-1, len(plan.infos))).all(0).tolist()

    def entries(self, live: list[Any]) -> Iterator[tuple[int, Entry]]:
        """Most entries are saved as they are. Finding those quickly keeps a large model fast."""
        storage, plan = self._storage, self._plan
        holder: Entry = next((entry for entry in live if RUN_STEP in entry), {})
        shown = {key: x for key, x in holder.items() if is_counter(key)}
        is_special = bool(
            storage.peers
            or storage.lends_averages
            or self._training
            or stock_state.first_rate_key(plan.spec.rule)
        )
        for index, (entry, cohort) in enumerate(zip(live, plan.cohort_of, strict=True)):
            declared = plan.slots(index)
            count = len(cohort.first_tallies) if cohort else 1
            if not (is_special or entry is holder):
                is_whole = len(entry) == count + len(declared) and "row_var" not in declared
                if cohort and is_whole and all(entry.get(name) is not None for name in declared):
                    yield index, dict(entry)
                    continue
                if len(entry) == count and self._is_idle[index]:
                    if storage.params[index].requires_grad:
                        yield index, {}
                    continue
            is_holder = bool(storage.peers) or entry is holder
            entry = self._entry(index, entry, is_holder) | (shown if is_holder else {})
            # torch.distributed.checkpoint asks for an entry for each trained parameter.
            if entry or storage.params[index].requires_grad:
                yield index, entry

    def _entry(self, index: int, live: Entry, is_needed: bool) -> Entry:
        storage, plan, notes = self._storage, self._plan, self._notes
        param, declared, cohort = storage.params[index], plan.slots(index), plan.cohort_of[index]
        others = {n: x for n, x in live.items() if n not in self._ours and not is_counter(n)}
        if id(param) in self._training and cohort and param.requires_grad:
            others[TRAINING] = self._training[id(param)]  # The model's state dict has the average.
        buffers.to_save(storage, others)
        notes.others = [*dict.fromkeys([*notes.others, *others])]
        slots = {name: x for name, x in live.items() if name in declared and x is not None}
        if not slots and (declared or cohort is None) and self._is_idle[index]:
            if not (is_needed or others):
                return {}
            # With `dampening`, a first update differs from one that finds a buffer of zeros.
            if cohort and not getattr(cohort.rule, "dampening", 0):
                slots = fitted_slots(plan, index, param, {}, storage.members)
        if storage.lends_averages and "average" in slots:
            slots["average"] = slots["average"].detach()  # A load gives this view its own memory.
            storage.saved_averages.append(weakref.ref(slots["average"]))
        if notes.has_stored_factors and not storage.members:
            slots |= stock_state.turned_factors(slots, plan.infos[index], to_stock=True)
        entry = {name: live[name] for name in plan.first_tallies(index)} | slots | others
        if storage.members is None and not plan.spec.groups:
            rate = self._groups[plan.host_group_of[index]]["lr"]
            entry = stock_state.with_first_rate(entry, plan.spec.rule, rate)
        return entry


def _plain(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_plain, value))
    if isinstance(value, np.ndarray):
        return torch.tensor(value)
    return value.item() if isinstance(value, np.generic) else value
