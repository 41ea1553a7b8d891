"""A spec as a flat dict by the spec's keys, so that single settings can be swapped."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from msgspec.structs import asdict

from optiframe.base.fields import Options, fields_of, to_data
from optiframe.compare.views import View
from optiframe.dialects import differences
from optiframe.errors import SpecError
from optiframe.params import ROLES, ParamInfo, selects
from optiframe.rules import RULES, Rule, is_original
from optiframe.schedules import Schedule
from optiframe.spec import Spec
from optiframe.spec.groups import Group, family
from optiframe.stages import STAGES

Settings = dict[str, Any]
"""A stage's key holds its `value`, or else true; it is None if the stage is off."""
SLIGHT = ("precision.weights", "count", "on_nonfinite", "max_skips")
"""Libraries differ in these keys. They matter only for missing, non-finite or 16-bit gradients."""


def flat(spec: Spec) -> Settings:
    """A spec's settings. Specs that differ only in their wording mostly give equal dicts."""
    name = family(spec.name) if is_original(spec.rule) else spec.name
    settings: Settings = {"name": name}
    for key, value in (vars(spec) | {x: None for x in STAGES if x not in vars(spec)}).items():
        if key == "weight_decay" and value and value.value == 0:
            value = None
        is_split = key in STAGES or key == "precision"
        if is_split and isinstance(value, Options) and not isinstance(value, Schedule):
            fields = asdict(value)
            fields.pop("optional", None)
            has_value = not isinstance(fields.get("value"), bool | None)
            settings[key] = fields.pop("value") if has_value else True
            settings |= {f"{key}.{field}": x for field, x in fields.items()}
        elif key != "rule":
            settings[key] = _data(value)
    return _with_one_mask(settings) | asdict(spec.rule)


def _data(value: Any) -> Any:
    """A value as plain data. Schedules stay objects, since they may hold a function."""
    if isinstance(value, Options) and not isinstance(value, Schedule):
        fields = {key: _data(x) for key, x in asdict(value).items()}
        if isinstance(value, Group):
            fields |= dict(fields.pop("switches"))
        if isinstance(value, Rule):  # Its nulls stay, or it would inherit those options.
            return {"name": value.name} | fields
        return {key: x for key, x in fields.items() if x is not None and key != "optional"}
    return tuple(map(_data, value)) if isinstance(value, tuple) else value


def _with_one_mask(settings: Settings) -> Settings:
    """Writes groups without decay, as torch has them, as optax's one mask."""
    groups = settings["groups"]
    decays = [group["weight_decay"]["value"] for group in groups if "weight_decay" in group]
    if not (settings["weight_decay"] and decays) or any(decays):
        return settings
    spared = [x for group in groups if "weight_decay" in group for x in group["match"]]
    rest = ({k: x for k, x in group.items() if k != "weight_decay"} for group in groups)
    exclude = (*settings["weight_decay.exclude"], *spared)
    return settings | {
        "weight_decay.exclude": exclude,
        "groups": tuple(x for x in rest if len(x) > 1),
    }


def uncompacted(settings: Settings) -> Settings:
    """The settings with float32 state, also in each group."""
    groups = ({k: x for k, x in group.items() if k != "precision"} for group in settings["groups"])
    return settings | {
        "precision.state": "float32",
        "groups": tuple(x for x in groups if len(x) > 1),
    }


def state_precisions(settings: Settings) -> list[str]:
    """The spec's `precision.state`, and then that of each group that sets it."""
    of_groups = (x["precision"]["state"] for x in settings["groups"] if "precision" in x)
    return [settings["precision.state"], *of_groups]


def nested(settings: Settings) -> dict[str, Any]:
    data = {key: x for key, x in settings.items() if "." not in key}
    if "precision" in data:  # Unlike a stage, it cannot be written as true.
        data["precision"] = {}
    for path, value in settings.items():
        key, dot, field = path.partition(".")
        if dot and settings[key] is not None:
            block = data[key] if isinstance(data[key], dict) else {}
            own = {} if settings[key] is True else {"value": settings[key]}
            data[key] = own | block | {field: value}
    return data


def spec_of(settings: Settings) -> Spec:
    return Spec(nested(settings))


def changed(settings: Settings, edits: Settings) -> Settings:
    """The edited settings. A new stage or rule gets its defaults."""
    if edits.get("name", settings["name"]) != settings["name"]:
        dropped = {*RULES[settings["name"]].__struct_fields__}
        dropped -= {*RULES[edits["name"]].__struct_fields__}
        settings = {key: x for key, x in settings.items() if key not in dropped}
    return flat(spec_of(settings | edits))


def variants(settings: Settings, edits: Iterable[Settings]) -> Iterator[Settings]:
    """The distinct, valid settings that the edits make, one edit at a time."""
    seen = [settings]
    for edit in edits:
        with contextlib.suppress(SpecError):
            if (new := changed(settings, edit)) not in seen:
                seen.append(new)
                yield new


def differing(a: Settings, b: Settings) -> dict[str, Settings]:
    """For each key in which they differ, the edits that give `a` the setting of `b`."""
    found: dict[str, Settings] = {}
    of_rule = RULES[b["name"]].__struct_fields__ if a["name"] != b["name"] else ()
    for path, value in b.items():
        if path not in a or path in of_rule:  # It comes with its stage or rule.
            found.setdefault(path.partition(".")[0] if "." in path else "name", {})[path] = value
        elif not differences.equal(a[path], value):
            found.setdefault(path, {})[path] = value
    return found


def in_terms_of(settings: Settings, own: View, common: View) -> Settings:
    """The settings with selectors that choose the same elements under the names of `common`."""

    def again(selectors: Iterable[str]) -> tuple[str, ...]:
        chosen = [any(selects(x, info) for x in selectors) for info in own.infos]
        return selecting(common.flags_from(own, chosen), common.infos)

    groups = ({**group, "match": again(group["match"])} for group in settings["groups"])
    settings = settings | {"groups": tuple(group for group in groups if group["match"])}
    if settings["weight_decay"] is not None:
        settings["weight_decay.exclude"] = again(settings["weight_decay.exclude"])
    return settings


def selecting(flags: Sequence[Any] | np.ndarray, infos: Sequence[ParamInfo]) -> tuple[str, ...]:
    """Selectors for the flagged tensors: each role that is flagged in full, and then names."""
    chosen = [info for info, flag in zip(infos, flags, strict=True) if flag]
    roles = {info.role for info in chosen}
    roles -= {info.role for info, flag in zip(infos, flags, strict=True) if not flag}
    names = (_alone(info, infos) for info in chosen if info.role not in roles)
    return (*(role for role in ROLES if role in roles), *names)


def _alone(info: ParamInfo, infos: Sequence[ParamInfo]) -> str:
    is_plain = re.fullmatch(r"[\w./]+", info.name) and info.name not in ROLES
    if is_plain and sum(selects(info.name, other) for other in infos) == 1:
        return info.name
    return f"re:^{re.escape(info.name)}$"


def brief(settings: Settings) -> dict[str, Any]:
    """The spec's data without the keys that have their defaults. A function stays a function."""
    kept = dict(settings)
    for key in [x for x in settings if x not in ("name", "lr")][::-1]:
        without = {k: x for k, x in kept.items() if k != key}
        try:
            kept = without if flat(spec_of(without)) == settings else kept
        except (SpecError, KeyError):
            continue
    return {key: plain(value) for key, value in nested(kept).items()}


def plain(value: Any) -> Any:
    """JSON data, with a schedule's defaults left out."""
    if isinstance(value, Schedule):
        return dict(_stated(value))
    if isinstance(value, dict):
        return {key: plain(x) for key, x in value.items()}
    return [*map(plain, value)] if isinstance(value, (tuple, list)) else to_data(value)


def _stated(schedule: Schedule) -> Iterator[tuple[str, Any]]:
    yield "schedule", schedule.kind
    if schedule.kind == "callable":
        return
    for field in fields_of(type(schedule)):
        if (value := getattr(schedule, field.name)) != field.default:
            yield field.name, plain(value)
