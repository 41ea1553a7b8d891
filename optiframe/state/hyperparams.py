"""Reading and writing settings by the spec's keys, between steps."""

import re
import types
from collections.abc import Iterator, Mapping, MutableMapping, Sequence, Set
from typing import Any

import numpy as np

from optiframe.base.fields import invalid, join, plain, read
from optiframe.base.ops import known_zero
from optiframe.base.traced import Traced
from optiframe.errors import SpecError, UnknownSettingError, suggestion
from optiframe.plan.plan import STEP, Plan
from optiframe.rules.rprop import Rprop
from optiframe.schedules.blocks import stand_in, with_reals
from optiframe.spec.settings import Block, Setting, Values
from optiframe.state import life
from optiframe.state.storage import Storage
from optiframe.state.written import Settings, of_member, simplest

IN_PROPORTION = ("lr", "weight_decay")
"""Where a host's groups differ in one of these, writing it keeps their ratios."""


class Hyperparams(MutableMapping[str, Any]):
    """An optimizer's real-valued settings, as a mapping that you can read and write between steps.

    You get this mapping from `optimizer.hyperparams`. Its keys are the spec's, such as `lr`,
    `betas`, `betas[1]` and `lookahead.step_size`. Writing a setting compiles nothing again.
    [Reading and writing](../settings.md#reading-and-writing) explains scheduled settings, and
    lists the settings that cannot change.

    - `hyperparams[key]` reads a setting. The key of a block, such as `lookahead`, gives a
      read-only mapping of the block's settings.
    - `hyperparams[key] = value` writes a setting, with the checks of `update`.
    - `del hyperparams[key]` returns a setting to the spec's value. The key stays in the mapping.

    An unknown key raises an error that is both a `SpecError` and a `KeyError`.

    In an ensemble, each setting reads as an array with a leading axis of members. Write one value
    for all members, or a list with a value for each.

    Examples:
        >>> import numpy as np, optiframe
        >>> optimizer = optiframe.Optimizer("adam", {"w": np.ones(2)})
        >>> optimizer.hyperparams["betas[1]"] = 0.95
        >>> optimizer.hyperparams["betas"]
        (0.9, 0.95)
        >>> del optimizer.hyperparams["betas"]
        >>> optimizer.hyperparams["betas"]
        (0.9, 0.999)
    """

    def __init__(self, storage: Storage, owner: object = None) -> None:
        self._storage, self._owner = storage, owner  # A storage may not keep its optimizer alive.

    def __getitem__(self, key: str) -> Any:
        storage, key = self._storage, _spelled(self._storage.plan, key)
        leading = _leading_group(storage, key)
        values = life.settings(storage, leading)
        if storage.members:
            values = {k: np.broadcast_to(x, storage.lead) for k, x in values.items()}
        found = by_name(values)
        if key in found or key in values:
            return _for_members(found[key] if key in found else values[key], storage.members)
        inside = [name for name in found if name.startswith(f"{key}.")]
        if not inside:
            raise _unknown(storage.plan, key)
        return types.MappingProxyType({name[len(key) + 1 :]: self[name] for name in inside})

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def update(self, changes: Any = (), /, **more: Any) -> None:
        """Write several settings at once. If any value is refused, none is written.

        Args:
            changes: The new values by key, as a dict or as pairs.
            **more: Further values, for keys that are Python names, as in `lr=1e-4`.

        Raises:
            SpecError: A key is unknown or cannot change, or a value is out of range, is a schedule
                or is traced by JAX.
            RuntimeError: The call is inside a compiled step.
        """
        storage = self._storage
        if storage.traced_settings():
            raise RuntimeError("settings are written between compiled steps, not inside one")
        values = parse(storage.plan, dict(changes, **more), storage.members)
        if traced := [key for key, x in values.items() if isinstance(x, Traced)]:
            raise SpecError(f"{traced[0]}: only to_optax takes a traced value.")
        if "lr" in values:
            require_effect(storage, values["lr"])
        storage.write_settings(checked(storage.plan, spread(storage, values), storage.members))

    def __delitem__(self, key: str) -> None:
        """Restore a setting to the spec's value, or to the value its host group was made with."""
        self._forget(keys_under(self._storage.plan, key))

    def clear(self) -> None:
        """Return every setting to the spec's value.

        A torch param group that was made with a value of its own returns to that value.
        """
        self._forget(set(self._storage.plan.settings))

    def _forget(self, keys: set[str]) -> None:
        storage = self._storage
        every = without(storage.read_settings(), storage.first_settings(), keys)
        storage.write_settings(checked(storage.plan, every, storage.members))

    def __iter__(self) -> Iterator[str]:
        return iter(by_name(self._storage.plan.settings))

    def __len__(self) -> int:
        return len(by_name(self._storage.plan.settings))

    def __repr__(self) -> str:
        return f"Hyperparams({dict(self)})"


def require_effect(storage: Storage, rate: Any) -> None:
    """Refuse a rate that rprop would ignore. A change to or from 0 is a pause, and passes."""
    plan = storage.plan
    if not (plan.cohorts and all(isinstance(cohort.rule, Rprop) for cohort in plan.cohorts)):
        return
    old = storage.read_settings()[0].get("lr", plan.nominal_lr)
    has_begun = storage.to_numpy(storage.read_tallies()[STEP])[..., plan.trained].all(-1)
    if np.any(has_begun & (old != 0) & (rate != 0) & (rate != old)):
        raise SpecError(
            "lr: rprop reads it only in a parameter's first update, so this would have no effect. "
            "Write step_sizes to bound its steps, or call reset() first to start them again."
        )


def by_name(values: Values) -> dict[str, Any]:
    """Group the values by name, so that `betas[0]` and `betas[1]` become the tuple `betas`."""
    found: dict[str, Any] = {}
    for key, value in values.items():
        name = re.sub(r"\[\d+\]$", "", key)
        found[name] = value if name == key else (*found.get(name, ()), value)
    return found


def _for_members(value: Any, members: int | None) -> Any:
    if not members:
        return value
    array = np.stack(value, -1) if isinstance(value, tuple) else np.array(value)
    array.flags.writeable = False  # It is a copy, so a write to it would be lost.
    return array


def _spelled(plan: Plan, key: str) -> str:
    key = re.sub(r"(^|\.)learning_rate$", r"\1lr", str(key))
    if (stem := key.removesuffix(".value")) in plan.blocks and stem in plan.settings:
        return stem  # A stage's `value` has the stage's own key.
    return re.sub(r"(?<=clip_norm)\.value$|(?<=weight_decay)\.value$", "", key)


def _unknown(plan: Plan, key: str) -> SpecError:
    names, (prefix, _, field) = list(by_name(plan.settings)), key.rpartition(".")
    if key in plan.blocks and "value" in plan.blocks[key].fixed:
        prefix, field = key, "value"
    block = plan.blocks.get(prefix)
    if block and field in block.options.__struct_fields__:
        reason = block.fixed.get(field, "it is part of the optimizer's structure")
        return UnknownSettingError(f"{key}: cannot move, since {reason}. Set it in the spec.")
    return UnknownSettingError(
        f"{key}: this optimizer has no such number; it has {', '.join(names)}. "
        f"Anything else must be in the spec.{suggestion(key, names)}"
    )


def keys_under(plan: Plan, key: str) -> set[str]:
    """The keys of the single numbers that `key` stands for, such as `betas[0]` for `betas`."""
    key = _spelled(plan, key)
    found = {k for k in plan.settings if re.match(rf"{re.escape(key)}($|\[)", k)}
    if not (found := found or {k for k in plan.settings if k.startswith(f"{key}.")}):
        raise _unknown(plan, key)
    return found


def parse(plan: Plan, changes: Mapping[str, Any], members: int | None = None) -> Settings:
    """Check `changes`. Give each single number as a float, a vector over members or a `Traced`."""
    names = by_name(plan.settings)
    values: Settings = {}
    for key, value in ((_spelled(plan, key), plain(x)) for key, x in changes.items()):
        if callable(value) or (isinstance(value, Mapping) and "schedule" in value):
            raise SpecError(f"{key}: a schedule is part of the structure; put it in the spec.")
        if isinstance(value, Mapping):
            values |= parse(plan, {join(key, name): x for name, x in value.items()}, members)
        elif key in plan.settings:
            values[key] = _number(plan.settings[key], value, members)
        elif key in names:
            items = zip(names[key], _items(key, value, len(names[key]), members), strict=True)
            values |= parse(plan, {setting.key: x for setting, x in items}, members)
        elif inside := [name for name in names if name.startswith(f"{key}.")]:
            raise invalid(key, value, f"a dict; or write {inside[0]}")
        else:
            raise _unknown(plan, key)
    return values


def parse_saved(plan: Plan, saved: Mapping[str, Any], members: int | None) -> Settings:
    """Parse saved settings, and drop those that the spec lacks. `resuming` announces that."""
    return parse(plan, {key: x for key, x in saved.items() if key in plan.settings}, members)


def _items(key: str, value: Any, size: int, members: int | None) -> Sequence[Any]:
    if isinstance(value, list):
        if len(value) == members and all(isinstance(x, list) and len(x) == size for x in value):
            return list(zip(*value, strict=True))
        if len(value) == size:
            return value
    each = f", or one such list for each of the {members} members" if members else ""
    raise invalid(key, value, f"a list of {size} numbers{each}")


def _number(setting: Setting, value: Any, members: int | None) -> Any:
    if isinstance(value, Traced):
        return value
    if not (members and isinstance(value, list)):
        return read(value, setting.real.kind, setting.key)
    if len(value) != members:
        raise invalid(setting.key, value, f"one number, or one for each of the {members} members")
    if all(isinstance(x, Traced) for x in value):
        return Traced(sum(x.array * row for x, row in zip(value, np.eye(members), strict=True)))
    return simplest([read(x, setting.real.kind, setting.key) for x in value])


def _leading_group(storage: Storage, key: str) -> int:
    """The host group whose value of `key` is read as the value of the whole optimizer."""
    if key in IN_PROPORTION:
        return next((number for number, x in enumerate(storage.proportions(key)) if x), 0)
    return next((x.host_group for x in storage.plan.cohorts if x.sources.rate == key), 0)


def spread(storage: Storage, values: Settings) -> list[Settings]:
    """Each host group's settings as they would be after `values` are written."""
    every = [each | values for each in storage.read_settings()]
    if len(every) <= 1:
        return every
    for key in values.keys() & IN_PROPORTION:
        shares = storage.proportions(key)
        if unit := shares[_leading_group(storage, key)]:
            for each, share in zip(every, shares, strict=True):
                each[key] = share if values[key] == unit else values[key] * (share / unit)
    return every


def without(
    every: Sequence[Settings], firsts: Sequence[Settings], keys: Set[str]
) -> list[Settings]:
    """Each host group's settings, with `keys` restored to their values in `firsts`."""
    return [
        {k: x for k, x in now.items() if k not in keys} | {k: first[k] for k in keys & first.keys()}
        for now, first in zip(every, firsts, strict=True)
    ]


def checked(plan: Plan, every: list[Settings], members: int | None = None) -> list[Settings]:
    """Check that each host group's settings agree with each other and the slots. Return them."""
    others = [block for block in plan.blocks.values() if block.prefix]
    for rule, settings in zip(plan.host_rules, every, strict=True):
        plan.require_unmoved(settings)
        for block in (rule, *others):
            _check_slots(block, settings)
            check_block(block, settings, members)
    return every


def _check_slots(block: Block, settings: Settings) -> None:
    for field in getattr(block.options, "slot_switches", ()):
        key = join(block.prefix, field)
        if known_zero(getattr(block.options, field)) and not known_zero(settings.get(key, 0.0)):
            raise SpecError(
                f"{key}: is 0 in the spec, so the optimizer keeps no slot for it. "
                "Give the spec any value above 0; after that, 0 can be written too."
            )


def check_block(
    block: Block, settings: Settings, members: int | None, options: Any = None, path: str = ""
) -> None:
    """Run the block's `check` on these settings. `options`, if given, replaces the block's own."""
    if block.keys.isdisjoint(settings):
        return
    spec = {key: real.of(block.options) for key, real in block.places.items()}
    values = spec | {key: settings[key] for key in spec.keys() & settings.keys()}
    if any(isinstance(x, Traced) for x in values.values()):
        return  # A traced value cannot be checked.
    takes_schedules = getattr(block.options, "value_ranges", ())
    for key, real in block.places.items():
        if real.field not in takes_schedules:
            values[key] = stand_in(values[key])
    for member in range(members or 1):
        try:
            pairs = zip(block.places.values(), of_member(values, member).values(), strict=True)
            with_reals(options or block.options, pairs).check()
        except ValueError as error:
            raise SpecError(f"{path or block.prefix or block.options.name}: {error}.") from None
