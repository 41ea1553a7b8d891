"""Follows the hyperparameters that hosts and schedulers write into `param_groups`."""

import json
import operator
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optiframe.base.ops import Ops, known, known_zero
from optiframe.errors import OptiframeWarning, SpecError
from optiframe.params import ParamInfo
from optiframe.plan import checks
from optiframe.plan.plan import Counters, HostGroup, Plan
from optiframe.spec import Spec
from optiframe.spec.settings import Setting
from optiframe.state import hyperparams, progress
from optiframe.state.written import Settings, Written, as_data
from optiframe_torch import capture
from optiframe_torch.state.param_groups import overrides
from optiframe_torch.state.param_groups.options import Group, GroupOptions, Read, get, put
from optiframe_torch.state.param_groups.scheduled import is_shown, shown

_PARAMS = operator.itemgetter("params")


class Groups:
    """Gives the plan and settings for the groups as they are now, cheaply if nothing changed."""

    def __init__(self, spec: Spec, members: int | None) -> None:
        self._spec, self._members = spec, members
        self.options = GroupOptions(spec, members)
        self.written: list[Written] = []
        """Each group's written settings, as of the last `plan`."""
        self.live: list[dict[str, Tensor]] = []
        """Each group's settings that are tensors on a device. `written` may lag behind these."""
        self.first: list[Settings] = []
        """The settings that each group was made with."""
        self.flags: list[Group] = []
        """The other options that each group was made with."""
        self.mark: str | None = None
        """In a shard, the spec's summary that we put in the first group. A load overwrites that."""
        self._shared: Settings = {}
        """Written settings that no group has a key for, such as the clipping limit."""
        self._kept: set[str] = set()
        """The settings whose slot stays while they are 0, since `hyperparams` wrote that."""
        self._infos: Sequence[ParamInfo] = ()
        self._sizes: list[int] = []
        self.dtypes: Sequence[Any] = ()
        """The parameters' dtypes. A change takes effect with the next list of infos."""
        self._seen: list[Group | None] = []
        """Copies of the groups. None stands for one that must be read every time."""
        self._read: list[Read] = []
        self._proportions: dict[str, list[float]] = {}
        self._watch = progress.RateWatch(spec)
        self._overruled = overrides.OverruledWatch()

    def take_spec(self, spec: Spec) -> None:
        self._spec, self.options, self._infos = spec, GroupOptions(spec, self._members), ()

    def plan(self, groups: Sequence[Group], infos: Sequence[ParamInfo]) -> Plan:
        # A single group cannot change its size under the same `infos`.
        is_single = len(groups) == len(self._sizes) == 1 and infos is self._infos
        sizes = self._sizes if is_single else [*map(len, map(_PARAMS, groups))]
        if sizes != self._sizes or infos is not self._infos or not _equal(groups, self._seen):
            self._update(groups, infos, sizes)
        return self._plan

    def _update(
        self, groups: Sequence[Group], infos: Sequence[ParamInfo], sizes: list[int]
    ) -> None:
        read, seen = [], []
        for number, group in enumerate(groups):
            before = self._read[number] if number < len(self._read) else None
            if before is None or not _equal(group, self._seen[number]):
                before = self.options.read(group, f"param_groups[{number}]", before, self._kept)
            read.append(before)
            seen.append(None if before.is_volatile else dict(group))
        new, old = ([x.structure for x in each] for each in (read, self._read))
        if sizes != self._sizes or infos is not self._infos or new != old or not new:
            hosts = [HostGroup(size, *x) for size, x in zip(sizes, new, strict=True)]
            self._plan = Plan(self._spec, infos, hosts, self.dtypes)
            self._overruled.places = overrides.overruled(self._plan)
        if len(self.first) != len(read):  # The host has assigned `param_groups`.
            self.first = [x.settings for x in read]
        if len(self.flags) != len(read):
            self.flags = [*map(self.options.flags_of, groups)]
        self._overruled.look(self._plan, [x.settings for x in read])
        if self._watch.is_active:
            both = min(len(read), len(self._read))
            self._watch.written(self._rates(self._read[:both]), self._rates(read[:both]))
        self._infos, self._sizes, self._read, self._seen = infos, sizes, read, seen
        self.written = [Written(self._shared | x.settings) for x in read]
        self.live = [{key: tensor for key, (tensor, _) in x.live.items()} for x in read]

    def may_object_to(self, group: Group, infos: Sequence[ParamInfo]) -> bool:
        """Whether a new group could cause an error or a warning, judged without the others."""
        read = self.options.read(group, "")
        try:
            plan = Plan(self._spec, infos, [HostGroup(len(infos), *read.structure)])
        except SpecError:
            return True
        is_overruled = any(key in read.settings for _, key in overrides.overruled(plan))
        may_decay = not known_zero(read.settings.get("weight_decay", 1.0))
        return is_overruled or any(checks.that_matter(self._spec, x, may_decay) for x in plan.infos)

    def read_again(self) -> None:
        """Have the next `plan` read every group, and ask the device for the `live` values."""
        self._seen = [None] * len(self._seen)
        self._read = [x._replace(live={}) if x.live else x for x in self._read]

    def refuse_what_a_replay_would_miss(self, groups: Sequence[Group]) -> None:
        for group, live in zip(groups, self.live, strict=True):
            if "initial_lr" in group and "lr" not in live:
                capture.refuse(
                    "a rate that a scheduler writes as a Python number",
                    "Schedule it in the spec, or give the rate as a tensor on the device.",
                )
            if "base_momentum" in group:
                capture.refuse(
                    "a momentum that a scheduler writes as a Python number",
                    "Schedule it in the spec, or pass cycle_momentum=False.",
                )

    def move_into(self, groups: Sequence[Group], tensors: Sequence[dict[str, Tensor]]) -> None:
        """Copy the groups' settings into these earlier `live` tensors, and use no other tensor."""
        for group, each in zip(groups, tensors, strict=True):
            for key, setting in self.options.settings.items():
                value = get(group, setting)
                if key in each and not is_shown(value):
                    each[key].detach().copy_(torch.as_tensor(value, dtype=each[key].dtype))
                    put(group, setting, each[key])
                elif _is_hosts_tensor(value):
                    put(group, setting, progress.to_python(value.squeeze()))
        self.read_again()

    def _rates(self, read: Sequence[Read]) -> np.ndarray:
        rates = [x.settings.get("lr", self._plan.nominal_lr) for x in read]
        return np.array([np.broadcast_to(rate, self._members or ()) for rate in rates])

    def write(self, groups: Sequence[Group], defaults: Group, every: Sequence[Settings]) -> None:
        """Write each group's settings from `every`. Call `plan` first, so `written` is current."""
        old = [each.values for each in self.written]
        for key, setting in self.options.settings.items():
            unwritten: Any = None if setting in self.options.scheduled else setting.nominal
            values: list[Any] = [each.get(key, unwritten) for each in every]
            changed = [
                n for n, x in enumerate(values) if not np.array_equal(x, old[n].get(key, unwritten))
            ]
            split = _split_tensors(groups, setting, values) if changed else set()
            for number in changed:
                value, held = values[number], get(groups[number], setting)
                if _is_hosts_tensor(held) and known(value) and id(held) not in split:
                    held.detach().fill_(value)
                else:
                    put(groups[number], setting, value)
                if key in self._spec.rule.slot_switches and known_zero(value):
                    self._kept.add(key)
            if changed and key != "lr":  # For the groups that are still to come.
                agree = all(np.array_equal(x, values[0]) for x in values)
                put(defaults, setting, values[0] if agree else unwritten)
        self._overruled.ours = list(every)
        self._shared = {k: x for k, x in every[0].items() if k not in self.options.settings}
        self._seen = [None] * len(self._seen)

    def show(self, xp: Ops, groups: Sequence[Group], counters: Counters, ready: Any = ()) -> None:
        """Put into the groups the values that the rule's schedules have for the next update.

        `ready` holds the values that are already computed, by key, as vectors over the members.
        """
        for setting in self.options.scheduled:
            if setting.key in ready:
                coming = ready[setting.key].clone()  # The next step writes there again.
                value = shown(coming if self._members else coming[0])
            else:
                value = shown(setting.at(xp, progress.clock_of(xp, counters, setting)))
            for group in groups:
                if is_shown(get(group, setting)):
                    put(group, setting, value)

    def proportions(self, groups: Sequence[Group], key: str) -> list[float]:
        """The groups' values of `key`. While all are 0, as in a warm-up, use earlier values."""
        if len(groups) == 1:
            return [1.0]
        values = [float(group[key]) for group in groups]
        if any(values):
            self._proportions[key] = values
        elif key == "lr" and all("initial_lr" in group for group in groups):
            return [float(group["initial_lr"]) for group in groups]
        if len(last := self._proportions.get(key, [])) == len(values):
            return last
        return [each.get(key, self._plan.nominals[key]) for each in self.first]

    def saved(self, **more: Any) -> str:
        """The state outside the groups, as text, which torch.distributed.checkpoint keeps whole."""
        data = {
            "settings": as_data(self._shared),
            "kept": sorted(self._kept),
            "proportions": self._proportions,
            "first": [*map(as_data, self.first)],
            "flags": self.flags,
        }
        return json.dumps(data | more)

    def restore(self, saved: str | None) -> None:
        data = json.loads(saved) if saved else {"settings": {}, "kept": [], "proportions": {}}
        plan = Plan(self._spec, [])
        shared = hyperparams.parse_saved(plan, data["settings"], self._members)
        self._shared, self._kept = shared, set(data["kept"])
        self._proportions = data["proportions"]
        if "first" in data:
            self.first = [hyperparams.parse_saved(plan, x, self._members) for x in data["first"]]
        self.flags = data.get("flags", self.flags)
        self._overruled.is_loading = True
        self._seen = [None] * len(self._seen)


def _is_hosts_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and not is_shown(value)


def _split_tensors(groups: Sequence[Group], setting: Setting, values: Sequence[Any]) -> set[int]:
    """The ids of the tensors that groups share, and that cannot hold all of their `values`."""
    wanted: dict[int, Any] = {}
    split = set()
    for group, value in zip(groups, values, strict=True):
        held = get(group, setting)
        if _is_hosts_tensor(held) and not np.array_equal(wanted.setdefault(id(held), value), value):
            split.add(id(held))
    if split:
        warnings.warn(
            f"param groups that share one tensor as their {setting.key} now differ in it, so those "
            "that changed no longer follow the tensor. Give each group a tensor of its own.",
            OptiframeWarning,
            stacklevel=2,
        )
    return split


def _equal(a: Any, b: Any) -> bool:
    try:
        return bool(a == b)
    except (RuntimeError, ValueError, NotImplementedError):  # The groups hold different arrays.
        return False
