"""Upgrades the state dicts and pickles that earlier releases saved of a torch optimizer."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from optiframe.base import versions
from optiframe.base.fields import plain
from optiframe.errors import CheckpointError, OptiframeWarning
from optiframe.params import ParamInfo
from optiframe.plan.plan import SAMPLE, TALLIES, Plan
from optiframe.spec.settings import Setting
from optiframe.state import progress, resuming
from optiframe.upgrade import pickles, roles, state
from optiframe_torch.counts.run_counters import RUN
from optiframe_torch.state.param_groups.options import Group
from optiframe_torch.state.state_dict.notes import Notes
from optiframe_torch.state.state_dict.resuming import Resume

Entry = dict[str, Any]

_OF_SCHEDULERS = {"lr": "initial_lr", "momentum": "base_momentum", "betas[0]": "base_momentum"}
"""The key that torch's schedulers add to a group whose setting they write."""


def pickled(saved: Mapping[str, Any]) -> tuple[int, list[ParamInfo]]:
    """A pickled optimizer's format, and today's descriptions of its parameters."""
    version = versions.readable(saved.get("_format", 1), versions.STATE_FORMAT, "the pickle")
    if version == versions.STATE_FORMAT:
        return version, list(map(ParamInfo.from_data, saved["_infos"]))
    return version, pickles.described(saved["_infos"], roles.need_pins(version))


def entries(plan: Plan, saved: Sequence[Entry], version: int) -> list[Entry]:
    """Each parameter's entry in `state`, as today's format has it."""
    if version == 1:
        return _from_format_1(plan, saved)
    if version < versions.STATE_FORMAT:
        # torch.distributed.checkpoint leaves a fresh sample in the state that it reads into.
        return [{name: x for name, x in entry.items() if name != SAMPLE} for entry in saved]
    return list(saved)


def _from_format_1(plan: Plan, saved: Sequence[Entry]) -> list[Entry]:
    """One entry held the run's counters. A parameter without slots had had no gradient."""
    if any(RUN in entry for entry in saved):
        raise CheckpointError(
            "a checkpoint of format 1 was read into a state dict of a later format. Load it as it "
            "is, as from torch.distributed.checkpoint.format_utils.dcp_to_torch_save."
        )
    holder = next((entry for entry in saved if "step" in entry), None)
    if holder is None:
        if any(saved):
            raise CheckpointError("the saved state has slots but no step counter")
        return [{} for _ in saved]
    first = plan.first_counters()
    counters = {n: progress.to_python(x) for n, x in holder.items() if n in first or "@" in n}
    new = [{name: x for name, x in entry.items() if name not in counters} for entry in saved]
    for index in plan.trained:
        if new[index] or not plan.required_slots(index):
            new[index] |= state.tallies(plan, index, counters)
    new[0][RUN] = {name: counters.get(name, x) for name, x in first.items()}
    return new


class ResumeWithoutSpec(Resume):
    """Before format 4, a state dict did not say which spec it was saved under.

    A saved value that differs from this optimizer's may have been written during the run, or may
    have been the other spec's. It is kept, with a warning.
    """

    doubts: dict[str, str]

    def settle(self, saved: Sequence[Group], live: Sequence[Group]) -> None:
        self.doubts = {}
        super().settle(saved, live)

    def basis(
        self, number: int, setting: Setting, value: Any, group: Group, live: Group, path: str
    ) -> tuple[bool, Any]:
        key, first = setting.key, self.first_value(number, setting)
        if key in (then := self.recorded("first", number) or {}):
            return np.array_equal(then[key], first), then[key]
        if value is None and first is not None:  # Only a schedule is saved as None.
            return False, value
        mark = _OF_SCHEDULERS.get(key)
        is_scheduled = mark in group and plain(live.get(mark, group[mark])) == plain(group[mark])
        is_written = is_scheduled or self.saved.get("settings") or self.saved.get("proportions")
        if not (is_written or np.array_equal(value, first)):
            self.doubts[path + key] = f"{path}{key} goes on at {value}, not {first}"
        return True, value

    def drop_slots_of_frozen(self, plan: Plan, saved: list[Entry], notes: Notes) -> None:
        """An earlier release's pattern could miss a parameter, such as one inside a wrapper."""
        for index, cohort in enumerate(plan.cohort_of):
            kept = {key: x for key, x in saved[index].items() if key in (RUN, *notes.others)}
            if cohort is None and saved[index].keys() - kept.keys() - {*TALLIES}:
                saved[index], name = kept, plan.infos[index].name
                self.sentences[name] = resuming.sentence(name, "trained", "frozen")

    def announce(self) -> None:
        if not self.doubts:
            super().announce()
            return
        changes = "".join(f" {sentence}." for sentence in self.sentences.values())
        warnings.warn(
            "this state dict is from a release that did not save its spec, so its settings are "
            f"taken for values that were written during the run: {'; '.join(self.doubts.values())}"
            ". If you have changed the spec, call optimizer.hyperparams.clear() to go on under it."
            f"{changes}",
            OptiframeWarning,
            stacklevel=2,
        )
