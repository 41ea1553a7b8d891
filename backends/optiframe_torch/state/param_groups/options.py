"""One param group's keys: which of them are numbers for the step, and which are structure."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from optiframe.base.fields import NonNegative, join, plain, read, read_options
from optiframe.base.ops import NUMPY, known, known_zero
from optiframe.errors import SpecError
from optiframe.plan.plan import Plan
from optiframe.rules import Rule
from optiframe.rules.adagrad import Adagrad
from optiframe.rules.sgd import MomentumRule
from optiframe.schedules import Clock
from optiframe.schedules.blocks import stand_in, with_reals
from optiframe.spec import Spec
from optiframe.spec.settings import Setting
from optiframe.spec.spec import CHOICES
from optiframe.stages import STAGES
from optiframe.stages.decay import read_weight_decay
from optiframe.state import hyperparams, progress
from optiframe.state.written import Settings, simplest
from optiframe_torch import capture, ops
from optiframe_torch.state.param_groups.scheduled import is_shown, shown

Group = dict[str, Any]
Live = dict[str, tuple[Tensor, Any]]
"""The settings that are tensors on a device, each with its value when it was last read."""

# Groups may carry any key of the host's own, so only torch's usual options are checked.
_RULE_KEYS = ("momentum", "dampening", "nesterov", "betas", "eps", "amsgrad", "rho", "centered")
_DECAYS = ("weight_decay", "decoupled_weight_decay")
SWITCHES = ("maximize", "decoupled_weight_decay")
_MODES = {False: "l2", True: "decoupled"}
_SPELLINGS = {
    "lr": ["lr", "learning_rate"],
    "weight_decay": [*_DECAYS, *(f"{key}.value" for key in _DECAYS)],
}
_IMMUTABLE = frozenset((float, int, bool, str, tuple, type(None), np.float64))


class Read(NamedTuple):
    """The result of reading one param group."""

    settings: Settings
    """The settings that differ from the spec's."""
    structure: tuple[Rule, bool, str | None]
    """The rule with the spec's numbers, and the rest of a `HostGroup`."""
    signature: Any
    """A value that is cheap to compare. While it stays equal, so does the structure."""
    is_volatile: bool
    """Whether the group holds a value that can change in place."""
    live: Live


class GroupOptions:
    """Reads and writes groups for one spec."""

    def __init__(self, spec: Spec, members: int | None) -> None:
        self._spec, self._members, plan = spec, members, Plan(spec, [])
        self._block = plan.blocks[""]
        unset = _unset_penalties(spec.rule)
        options = self._options = tuple(x for x in spec.rule.__struct_fields__ if x not in unset)
        keys = ["lr", *self._block.places]
        if spec.weight_decay is not None:
            keys.append("weight_decay")
        self.settings = {key: plan.settings[key] for key in keys}
        """The settings that each group has for itself."""
        self.scheduled = [x for x in self.settings.values() if x.is_scheduled and not x.keeps_shape]
        self._fields: dict[str, list[Setting]] = {}
        for setting in self.settings.values():
            self._fields.setdefault(field_of(setting), []).append(setting)
        self.fields = frozenset(self._fields)
        """The groups' keys that hold settings."""
        whole = {
            field
            for field, items in self._fields.items()
            if items[0].real.item is None or len(items) == len(getattr(spec.rule, field))
        }
        self._structural = [key for key in (*options, "weight_decay") if key not in whole]
        stages = [key for stage in STAGES.values() for key in (stage.key, *stage.shorthands)]
        of_chain = {*stages, "layer_decay"} - {"weight_decay", *SWITCHES, *options}
        of_muon = ["adjust_lr_fn"] if "adjust_lr" in options else []
        of_torch = (*_RULE_KEYS, *of_muon, "differentiable")
        self._foreign = {*of_chain, *of_torch, *unset, "count"} - {*options}
        self._needs_momentum = {
            key: idle
            for key, idle in (("dampening", 0.0), ("nesterov", False))
            if isinstance(spec.rule, MomentumRule) and getattr(spec.rule, key, idle) != idle
        }
        """The spec's options that have no effect in a group without momentum, as in torch."""
        self._has_check = type(spec.rule).check is not Rule.check

    def defaults(self) -> Group:
        own = {key: getattr(self._spec.rule, key) for key in self._options}
        group = {"lr": None, **own, "weight_decay": 0.0}
        group["maximize"], decay = self._spec.maximize, self._spec.weight_decay
        if decay and decay.mode in _MODES.values():
            group["decoupled_weight_decay"] = decay.mode == "decoupled"
        for setting in self.settings.values():
            is_live = setting in self.scheduled
            put(group, setting, shown(setting.at(NUMPY, Clock(0))) if is_live else setting.nominal)
        return group

    def flags_of(self, group: Group) -> Group:
        """The group's options that are not settings, as JSON data."""
        keys = (*self._options, "weight_decay", *SWITCHES)
        found = {key: plain(group[key]) for key in keys if key in group and key not in self.fields}
        return {key: value for key, value in found.items() if _is_data(value)}

    def complete(self, saved: Group) -> None:
        """Give a saved group the options that its rule has gained since it was saved."""
        defaults = self.defaults()
        saved.update({key: defaults[key] for key in self._options} | saved)

    def read(self, group: Group, path: str, before: Read | None = None, kept: Any = ()) -> Read:
        """`kept` names the settings whose slot stays while they are 0."""
        live: Live = {}
        if self._needs_momentum and known_zero(group["momentum"]) and "momentum" not in kept:
            group = group | self._needs_momentum
        settings, odd, is_volatile = self._numbers(group, path, before.live if before else {}, live)
        switches = [self.settings[key] for key in self._spec.rule.slot_switches]
        zeros = [x.key for x in switches if known_zero(settings.get(x.key, x.value))]
        off = [key for key in zeros if key not in kept]
        foreign = {key: group[key] for key in self._foreign.intersection(group)}
        structure = [*map(group.__getitem__, self._structural)]
        if not _IMMUTABLE.issuperset(map(type, structure)):
            structure, is_volatile = plain(structure), True
        signature = (structure, odd, off, foreign, *map(group.get, SWITCHES))
        if before is not None and signature == before.signature:
            rule, *_ = found = before.structure
        else:
            self._refuse_foreign(foreign, path)
            rule = self._rule(group, settings, odd, off, path)
            found = (rule, *self._switches(group, path))
        if rule is not self._spec.rule:  # The rule's switches may not hold the spec's numbers.
            settings = {x.key: x.nominal for x in switches if not x.is_scheduled} | settings
        if self._has_check and not odd:
            hyperparams.check_block(self._block, settings, self._members, rule, path)
        return Read(settings, found, signature, is_volatile, live)

    def own_settings(self, group: Group, defaults: Group, path: str) -> Settings:
        """Check a new group. Of `defaults`, only the rate is the host's; we write the others."""
        settings = self.read(defaults | group, path).settings
        return {
            k: x for k, x in settings.items() if k == "lr" or field_of(self.settings[k]) in group
        }

    def _numbers(
        self, group: Group, path: str, asked: Live, live: Live
    ) -> tuple[Settings, Group, bool]:
        """The settings, the keys whose values have another form than the spec's, and `is_volatile`.

        This fills `live`, and asks the device only for the tensors that are not among `asked`.
        """
        settings, odd, is_volatile = {}, {}, False
        for field, items in self._fields.items():
            given, is_tuple = group[field], items[0].real.item is not None
            if is_tuple and not self._has_items(field, given):
                odd[field] = plain(given)
                continue
            is_volatile |= is_tuple and type(given) is not tuple
            for setting in items:
                value = given[setting.real.item] if is_tuple else given
                if type(value) is not float or not setting.admits(value):
                    is_volatile |= type(value) not in _IMMUTABLE or value is None
                    if is_shown(value) and setting in self.scheduled:
                        continue
                    if value is None and not is_tuple:
                        odd[field] = None
                        continue
                    tensor, number = asked.get(setting.key, (None, None))
                    number = number if tensor is value else self._number(setting, value, path)
                    if self._stays_on_device(setting, value):
                        live[setting.key] = value, number
                    value = number
                if not known(value) or value != setting.nominal or setting in self.scheduled:
                    settings[setting.key] = value
        return settings, odd, is_volatile

    def _stays_on_device(self, setting: Setting, value: Any) -> bool:
        """Reading a device's tensor stalls each step, so only a slot's switch is read."""
        is_there = isinstance(value, Tensor) and not ops.on_host([value])
        return is_there and setting.key not in self._spec.rule.slot_switches

    def _has_items(self, field: str, given: Any) -> bool:
        size = len(getattr(self._spec.rule, field))
        return isinstance(given, (tuple, list, Tensor, np.ndarray)) and len(given) == size

    def _number(self, setting: Setting, given: Any, path: str) -> Any:
        if isinstance(given, Tensor):
            capture.refuse(
                f"reading the tensor at {path}.{setting.key}",
                "Give a number, and change it through optimizer.hyperparams."
                if setting.key in self._spec.rule.slot_switches
                else "Keep it on the device, change it in place, and take a step before capturing.",
            )
        value, where = plain(given), f"{path}.{setting.key}"
        if self._members and isinstance(value, list) and len(value) == self._members:
            return simplest([read(x, setting.real.kind, where) for x in value])
        if setting.key == "lr":
            return progress.checked_rate(given)
        return read(value, setting.real.kind, where)

    def _refuse_foreign(self, foreign: Mapping[str, Any], path: str) -> None:
        for key, value in foreign.items():
            if key == "differentiable":
                if value:
                    raise SpecError(f"{path}.differentiable: the update is not differentiable.")
            elif key == "adjust_lr_fn":
                raise SpecError(f"{path}.{key}: once the group is added, write adjust_lr.")
            elif key in _RULE_KEYS:
                raise SpecError(f"{path}.{key}: {self._spec.name} has no such option.")
            elif self._changes_the_chain(key, value):
                raise SpecError(
                    f"{path}.{key}: cannot be set for one param group; put it in the spec, and "
                    "change its numbers through optimizer.hyperparams. If it is a note of the "
                    "program's own, give it another name."
                )

    def _changes_the_chain(self, key: str, value: Any) -> bool:
        """Whether the key switches a stage or picks a count. Any other `count` is the host's."""
        if key == "count":
            return value in CHOICES["count"]
        return bool(value) or any(stage.key == key for stage in self._spec.stages())

    def _switches(self, group: Group, path: str) -> tuple[bool, str | None]:
        """Whether the group maximizes, and its decay's mode if that is not the spec's."""
        spec, options = self._spec, self._spec.rule.__struct_fields__
        climbs, decoupled = (
            None
            if key in options or group.get(key) is None
            else read(plain(group[key]), bool, f"{path}.{key}")
            for key in SWITCHES
        )
        mode = None if decoupled is None or not spec.weight_decay else _MODES[decoupled]
        is_own = spec.weight_decay and mode != spec.weight_decay.mode
        return spec.maximize if climbs is None else climbs, mode if is_own else None

    def _rule(
        self, group: Group, settings: Settings, odd: Group, off: Sequence[str], path: str
    ) -> Rule:
        spec = self._spec
        if spec.weight_decay is None or "weight_decay" in odd:
            where = f"{path}.weight_decay"
            read_weight_decay(
                read(plain(group["weight_decay"]), NonNegative, where), spec.rule, where
            )
        if "lr" in odd:
            progress.checked_rate(odd["lr"])
        options = {key: group[key] for key in self._options}
        moving = [self.settings[k] for k, x in self._block.places.items() if x.field not in odd]
        for setting in moving:
            put(options, setting, float(np.max(settings.get(setting.key, stand_in(setting.value)))))
        rule = read_options(type(spec.rule), plain(options), path, spec.name)

        def structural(setting: Setting) -> Any:
            if setting.key not in rule.slot_switches:
                return setting.value
            # Only whether it is 0 counts here; the step takes the number from the settings.
            return 0.0 if setting.key in off else setting.value or 0.5

        rule = with_reals(rule, [(setting.real, structural(setting)) for setting in moving])
        return spec.rule if rule == spec.rule else rule


def _unset_penalties(rule: Rule) -> tuple[str, ...]:
    """Programs keep notes of their own under these keys, so a group cannot turn them on."""
    return ("l1", "l2") if isinstance(rule, Adagrad) and rule.l1 is rule.l2 is None else ()


def field_of(setting: Setting) -> str:
    return "weight_decay" if setting.key == "weight_decay" else setting.real.field


def _is_data(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_data, value))
    return value is None or isinstance(value, (bool, int, float, str))


def has_place(group: Group, setting: Setting, like: Group) -> bool:
    """Whether a saved group holds the setting where a live one does."""
    field = field_of(setting)
    if field not in group or setting.real.item is None:
        return field in group
    return isinstance(items := plain(group[field]), list) and len(items) == len(like[field])


def get(group: Mapping[str, Any], setting: Setting) -> Any:
    value = group[field_of(setting)]
    return value if setting.real.item is None else value[setting.real.item]


def put(group: Group, setting: Setting, value: Any) -> None:
    if (item := setting.real.item) is not None:
        items = group[field_of(setting)]
        value = (*items[:item], value, *items[item + 1 :])
    group[field_of(setting)] = value


def tensors_in(source: Any, settings: Mapping[str, Setting]) -> list[tuple[Setting, Tensor]]:
    """The tensors that a spec's dict gives as settings. Stock optimizers keep reading those."""
    if not isinstance(source, Mapping):
        return []
    given, found = dict(_tensors(source, "")), []
    if source.get("dialect", "torch") == "torch":
        for key, setting in settings.items():
            paths = [path for path in _SPELLINGS.get(key, [key]) if path in given]
            found += [(setting, given.pop(path)) for path in paths if not setting.is_scheduled]
    if given:
        raise SpecError(
            f"the tensors at {list(given)} would be read only once, and changing them would have "
            "no effect. Give the spec plain numbers, and change them through optimizer.hyperparams."
        )
    return found


def _tensors(value: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor) and value.numel() == 1:
        yield path, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _tensors(item, join(path, key))
    elif isinstance(value, (list, tuple, Tensor)):
        for index, item in enumerate(value):
            yield from _tensors(item, f"{path}[{index}]")
