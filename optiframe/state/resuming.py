"""Resuming a run under a spec that differs from the one that its state was saved with.

Settings come from the current spec. A setting that differs from the saved spec's replaces even a
value that was written during the run. For any other setting, a written value is kept.
"""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from optiframe.base.fields import to_data
from optiframe.errors import CheckpointError, OptiframeWarning, SpecError
from optiframe.spec import Spec
from optiframe.spec.settings import blocks, settings
from optiframe.stages import STAGES

SLOT_MEANING = ("lr_in_momentum", "amsgrad_mode")
"""These options change what a slot's numbers mean, but not its name or shape."""
UNSAVED = "a Python function"
"""Stands for a value that is no plain data."""

Summary = dict[str, dict[str, Any]]
"""A spec as JSON data. `options` has the spec's keys, and `settings` has those of `hyperparams`.
"""


def summary(spec: Spec) -> Summary:
    """What a state keeps of its spec. Unlike `Spec.to_dict`, it takes any spec."""
    fields = dict(vars(spec))
    rule = fields.pop("rule")
    fields |= {name: getattr(rule, name) for name in rule.__struct_fields__}
    values = {key: setting.value for key, setting in settings(spec, blocks(spec)).items()}
    return {
        "options": {"name": rule.name} | {key: _data(x) for key, x in fields.items()},
        "settings": {key: _data(x) for key, x in values.items()},
    }


def state_precisions(saved: Summary | None) -> list[tuple[Any, str]]:
    """Each `precision.state` that a summary gives, after the selectors of its group."""
    options = saved["options"] if saved else {}
    every = (x for x in (options, *(options.get("groups") or ())) if isinstance(x, dict))
    given = ((x.get("match"), x.get("precision", {}).get("state")) for x in every)
    return [(match, state) for match, state in given if state]


def _data(value: Any) -> Any:
    try:
        return to_data(value)
    except SpecError:
        return UNSAVED


class Changes(NamedTuple):
    settings: frozenset[str] = frozenset()
    """The keys whose written values give way to the spec."""
    sentences: Mapping[str, str] = {}
    """A sentence for each changed key of the spec, with its old and its new value."""


def changes(saved: Summary, spec: Spec) -> Changes:
    """The changes from a saved spec to `spec`. Raises if they give the slots another meaning."""
    now = summary(spec)
    theirs, ours = saved["options"], now["options"]
    # A registered stage has no key while it is off.
    theirs = {key: None for key in ours if key in STAGES} | theirs
    is_same_rule = theirs.get("name") == ours["name"]
    ours = ours | {x: None for x in theirs if x not in ours and (is_same_rule or x in STAGES)}
    differing = [key for key, x in ours.items() if theirs.get(key, x) != x]
    if not any(each["settings"].get("weight_decay") for each in (saved, now)):
        differing = [key for key in differing if key != "weight_decay"]  # Any mode decays by 0.
    sentences = {key: sentence(key, theirs[key], ours[key]) for key in differing}
    require_same_meaning(sentences)
    _require_same_meaning_in_groups(theirs.get("groups"), ours["groups"])
    keys = (key for key, x in now["settings"].items() if saved["settings"].get(key, x) != x)
    return Changes(frozenset(keys), sentences)


def sentence(key: str, was: Any, now: Any) -> str:
    """Of a block with the same keys as before, such as a schedule, name only those that differ."""
    if isinstance(was, dict) and isinstance(now, dict) and was.keys() == now.keys() and was != now:
        paths = {name: f"{key}.{name}".removesuffix(".value") for name in now}
        return "; ".join(sentence(paths[x], was[x], now[x]) for x in now if was[x] != now[x])
    return f"{key} was {was} and is now {now}"


def require_same_meaning(sentences: Mapping[str, str]) -> None:
    for key in filter(sentences.__contains__, SLOT_MEANING):
        raise CheckpointError(
            f"{sentences[key]}, which gives the saved slots another meaning. Keep it as it was, "
            "or load only the weights."
        )


def _require_same_meaning_in_groups(saved: Any, now: Any) -> None:
    if not (isinstance(saved, list) and isinstance(now, list)):
        return
    for position, (theirs, ours) in enumerate(zip(saved, now, strict=False)):
        old, new = theirs.get("rule") or {}, ours.get("rule") or {}
        differing = [key for key in old.keys() & new.keys() if old[key] != new[key]]
        if theirs["match"] == ours["match"]:
            path = f"groups[{position}].rule"
            require_same_meaning({x: sentence(f"{path}.{x}", old[x], new[x]) for x in differing})


def announce(sentences: Mapping[str, str]) -> None:
    """Give a load's one warning. Call this after the checks, and before anything is written."""
    if sentences:
        warnings.warn(
            f"the run goes on under another spec: {'; '.join(sentences.values())}",
            OptiframeWarning,
            stacklevel=3,
        )
