"""What a spec can name, described from the code, for the command line and the manual's tables."""

import inspect
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import inspect as types

from optiframe.base.fields import Options, fields_of, to_data, type_of
from optiframe.dialects.registry import DIALECTS
from optiframe.dialects.table import Dialect
from optiframe.rules import RULES, Rule
from optiframe.schedules import KINDS, Schedule
from optiframe.solvers import LossRule, Solver
from optiframe.spec import files
from optiframe.stages import STAGES, Stage


def kinds() -> dict[str, Mapping[str, Any]]:
    return {
        "rules": dict(sorted(RULES.items())),
        "schedules": KINDS,
        "stages": STAGES,
        "presets": {
            name: (files.PRESETS / f"{name}.yaml").read_text("utf-8") for name in files.presets()
        },
        "dialects": DIALECTS,
    }


def options(cls: type[Options], without: Iterable[type[Options]] = ()) -> list[str]:
    """Each option as `key: default/other/choices`, but not those that `without` has too."""
    known = {x for other in without for x in options(other)}
    found = (_option(field) for field in fields_of(cls))
    return [x for x in found if x not in known]


def _option(field: Any) -> str:
    if field.required:
        return str(field.name)
    kind = type_of(field.type)
    literals = (x for x in getattr(kind, "types", [kind]) if isinstance(x, types.LiteralType))
    choices = (value for literal in literals for value in literal.values)
    return f"{field.name}: " + "/".join(map(shown, dict.fromkeys([field.default, *choices])))


def shown(value: Any) -> str:
    """The value as YAML, with short numbers."""
    if isinstance(value, tuple):
        return f"[{','.join(map(shown, value))}]"
    if isinstance(value, float):
        return re.sub(r"e\+?(-?)0", r"e\1", f"{value:g}")
    return value if isinstance(value, str) else json.dumps(to_data(value))


def described(entry: Any) -> str:
    if isinstance(entry, str):
        return re.sub(r"# yaml-language-server.*", "", entry).strip()
    if isinstance(entry, Dialect):
        lines = [f"Optimizers: {', '.join(entry.entries)}"]
        if entry.schedules:
            lines.append(f"Schedules: {', '.join(entry.schedules)}")
        return "\n".join([*lines, *(f"Refused: {x}: {why}" for x, why in entry.refused.items())])
    own, *bases = lineage(entry)
    texts = [inspect.cleandoc(own.__doc__)]
    texts += [f"{cls.__name__}: {inspect.cleandoc(cls.__doc__)}" for cls in bases]
    listed = options(entry)
    if issubclass(entry, Rule):
        decay = f"weight_decay: {shown(entry.default_decay)}, {entry.decay_mode or 'needs a mode'}"
        listed = [f"lr: {shown(entry.default_lr)}", *listed]
        if not issubclass(entry, LossRule):
            listed.append(decay)
    return "\n\n".join([*texts, "\n".join(f"  {x}" for x in listed)]).rstrip()


def lineage(entry: type) -> list[Any]:
    """The classes whose docstrings describe a rule, stage or schedule, its own first."""
    return [cls for cls in entry.__mro__ if _adds(cls)]


def _adds(cls: type) -> bool:
    """Whether the class has a docstring of its own, beyond that of its kind's base class."""
    is_base = cls in (Rule, LossRule, Schedule, Stage, Solver)
    return bool(cls.__doc__) and issubclass(cls, Options) and cls is not Options and not is_base
