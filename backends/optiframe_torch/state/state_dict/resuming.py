"""Which of a saved param group's settings go on, and which give way to this optimizer's own.

A group's *basis* for a setting is the value that it was made with: its own, the constructor's or
the spec's. If the basis is unchanged, a value that was written during the run is kept.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from optiframe.base.fields import plain
from optiframe.spec import Spec
from optiframe.spec.settings import Setting
from optiframe.state import resuming
from optiframe.state.written import as_data
from optiframe_torch.state.param_groups import options
from optiframe_torch.state.param_groups.groups import Groups
from optiframe_torch.state.param_groups.options import Group
from optiframe_torch.state.state_dict.notes import WRITTEN

_OF_ONE_CYCLE = ("initial_lr", "max_lr", "min_lr")


class Resume:
    """Settles the saved groups' settings for one load. `written` is the first one's JSON."""

    def __init__(self, spec: Spec, ours: Groups, written: str | None) -> None:
        self._ours, self._now = ours, resuming.summary(spec)
        self.saved = json.loads(written) if written else {}
        self._then: resuming.Summary | None = self.saved.get("spec")
        changes = resuming.changes(self._then, spec) if self._then else resuming.Changes()
        self._changed = set(changes.settings)
        self.sentences = dict(changes.sentences)
        self.old_bases: dict[int, float] = {}
        """The saved `initial_lr` of each group whose scheduler starts from another rate here."""

    def settle(self, saved: Sequence[Group], live: Sequence[Group]) -> None:
        """Replace the settings in the `saved` groups that give way to this optimizer's own."""
        for number, (group, own) in enumerate(zip(saved, live, strict=True)):
            path = f"param_groups[{number}]." if len(saved) > 1 else ""
            self._settle_flags(number, group, path)
            for setting in self._ours.options.settings.values():
                self._settle(number, setting, group, own, path)

    def written(self) -> str:
        """The saved JSON without the settings that changed, for `Groups.restore`."""
        data: dict[str, Any] = {"settings": {}, "kept": [], "proportions": {}} | self.saved
        return json.dumps(
            {
                "settings": _without(data["settings"], self._changed),
                "kept": [key for key in data["kept"] if key not in self._changed],
                "proportions": _without(data["proportions"], self._changed),
            }
        )

    def recorded(self, what: str, number: int) -> dict[str, Any] | None:
        every = self.saved.get(what, ())
        return every[number] if number < len(every) else None

    def _settle_flags(self, number: int, group: Group, path: str) -> None:
        now, then = self._ours.flags[number], self.recorded("flags", number)
        saved = self._ours.options.flags_of(group)
        then = saved if then is None else then
        for key in sorted({*now, *then, *options.SWITCHES} - self._ours.options.fields):
            is_new = key in now and key not in group
            if not is_new and key in then and then[key] == now.get(key):
                continue
            if key in now:
                group[key] = tuple(now[key]) if isinstance(now[key], list) else now[key]
            else:
                group.pop(key, None)
            decays = group.get("weight_decay") or key != "decoupled_weight_decay"
            if key in now and saved.get(key, now[key]) != now[key] and decays:
                resuming.require_same_meaning({key: resuming.sentence(key, saved[key], now[key])})
                self._say(path, key, saved[key], now[key])

    def _settle(self, number: int, setting: Setting, group: Group, live: Group, path: str) -> None:
        key, own, first = setting.key, self._ours.first[number], self.first_value(number, setting)
        if not options.has_place(group, setting, live):
            group[options.field_of(setting)] = live[options.field_of(setting)]
            options.put(group, setting, first)
            return
        value, then = plain(options.get(group, setting)), self.recorded("first", number)
        is_kept, was = self.basis(number, setting, value, group, live, path)
        if is_kept:
            return
        self._changed.add(key)
        held = options.get(live, setting)
        is_followed = isinstance(held, Tensor) and np.array_equal(plain(held), first)
        options.put(group, setting, held if is_followed else first)
        if key == "lr" and "initial_lr" in live and plain(group.get("initial_lr")):
            # A scheduler is running, and goes on from the same share of its new start.
            share = value / plain(group["initial_lr"])
            options.put(group, setting, share * plain(live["initial_lr"]))
            self.old_bases[number] = plain(group["initial_lr"])
        if not np.array_equal(value, first) and (
            key in own or key in (then or ()) or not self._then
        ):
            self._say(path, key, was, self._basis_now(number, key))
        if key == "lr":
            for name in group.keys() & _OF_ONE_CYCLE:
                group[name] = live.get(name, first if name == "initial_lr" else group[name])

    def first_value(self, number: int, setting: Setting) -> Any:
        """What a group of this optimizer was made with. None stands for the spec's schedule."""
        follows = setting in self._ours.options.scheduled
        return self._ours.first[number].get(setting.key, None if follows else setting.nominal)

    def basis(
        self, number: int, setting: Setting, value: Any, group: Group, live: Group, path: str
    ) -> tuple[bool, Any]:
        """Whether the saved `value` goes on, and the saved group's basis for the setting."""
        assert self._then
        then = self.recorded("first", number) or {}
        was = then.get(setting.key, self._then["settings"].get(setting.key))
        return was == self._basis_now(number, setting.key), was

    def _basis_now(self, number: int, key: str) -> Any:
        return as_data(self._ours.first[number]).get(key, self._now["settings"][key])

    def announce(self) -> None:
        resuming.announce(self.sentences)

    def _say(self, path: str, key: str, was: Any, now: Any) -> None:
        if key not in self.sentences:
            self.sentences[path + key] = resuming.sentence(path + key, was, now)


def has_spec(written: str | None) -> bool:
    return bool(written and "spec" in json.loads(written))


def mark_shard(spec: Spec, ours: Groups, groups: Sequence[Group]) -> None:
    """ZeroRedundancyOptimizer saves and loads copies of the live groups, so they carry the spec."""
    groups[0][WRITTEN] = ours.mark = ours.saved(spec=resuming.summary(spec))


def follow_shard(optimizer: Any, *_: Any) -> None:
    """A hook before each step of a shard, which is not told when its groups were loaded."""
    ours, groups = optimizer.storage.groups, optimizer.param_groups
    if (written := groups[0][WRITTEN]) != ours.mark:
        if has_spec(written):
            resume = Resume(optimizer.spec, ours, written)
            resume.settle(groups, [optimizer.defaults] * len(groups))
            resume.announce()
        groups[0][WRITTEN] = ours.mark


def _without(values: Mapping[str, Any], keys: set[str]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}
