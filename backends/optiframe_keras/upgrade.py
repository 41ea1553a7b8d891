"""Upgrades the values that earlier releases saved of a Keras optimizer.

They had no `format` variable. Ahead of the slots came format 1's counters for the scalars that
rules carry, and format 1 ended with the slots. A format-3 state whose roles mattered had a byte as
its mark among the last values, and its `tf.train.Checkpoint` had an empty child.
"""

import sys
import types
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from optiframe.base.ops import to_numpy
from optiframe.base.versions import STATE_FORMAT, readable
from optiframe.errors import OptiframeWarning
from optiframe.plan.plan import Plan
from optiframe.state import table
from optiframe.state.tallies import STAMP
from optiframe.upgrade import pickles, state
from optiframe_keras.state.storage import FORMAT, KerasStorage
from optiframe_keras.state.variables import Counts, assign

Values = list[np.ndarray]

# The second release's pickles of a Keras 2 optimizer name inner classes in these modules.
for _module, _name in (("storage", "KerasStorage"), ("variables", "Counts")):
    _alias = sys.modules[f"{__package__}.step.{_module}"] = types.ModuleType(_module)
    setattr(_alias, _name, pickles.Attributes)


def with_format(saved: Values, position: int, is_marked: bool | None) -> Values:
    """The values with their format at `position`. A checkpoint says itself if it `is_marked`."""
    if any(x.dtype == np.uint8 and x != 0 for x in saved if not x.ndim):
        return saved
    rest = [x for x in saved[position:] if x.dtype != np.uint8]
    if is_marked is None:
        is_marked = position + len(rest) < len(saved)
    return [*saved[:position], np.array(3 if is_marked else 2, np.uint8), *rest]


def split_carried(plan: Plan, saved: Values, start: int) -> tuple[dict[str, np.ndarray], Values]:
    """Format 1's carried scalars, which begin at `start`, and all other values."""
    of_cohorts = (state.carried_keys(plan, indices[0]) for indices in plan.cohorts.values())
    keys = dict.fromkeys(key for found in of_cohorts for key in found.values())
    carried = dict(zip(keys, saved[start:], strict=False))
    return carried, [*saved[:start], *saved[start + len(keys) :]]


def built_values(
    storage: KerasStorage, saved: Values, slot_count: int, step: np.ndarray
) -> tuple[Values, dict[str, np.ndarray]]:
    """Today's values for the variables that `build` makes, and the scalars for `take_carried`.

    `slot_count` of those variables come before the counts.
    """
    carried, values = split_carried(storage.plan, saved, storage.host_count)
    if len(values) == slot_count:  # Format 1. With this stamp, each count follows the run's.
        stamp = storage.counts.counters[STAMP]
        counts = [np.full(x.shape, -1 if x is stamp else 0) for x in storage.count_variables]
        return [*values, *counts, storage.early_table()], carried
    is_current = len(values) > slot_count + 1 and np.array_equal(values[slot_count + 1], step)
    return values, {} if is_current else carried


def take_carried(storage: KerasStorage, counters: Mapping[str, np.ndarray]) -> None:
    """Write format 1's carried scalars into the tallies."""
    if not any("@" in key for key in counters):
        return
    plan, xp = storage.plan, storage.xp
    columns = state.tally_columns(plan, {**counters, "step": np.zeros(storage.lead, int)})
    names = {name for cohort in plan.cohorts for name in cohort.carried.values()}
    carried = Counts({}, {name: storage.counts.tallies[name] for name in names})
    for variable, value in carried.writes(xp, {}, columns):
        assign(variable, to_numpy(value))


def named_values(
    children: Mapping[str, Any], values: dict[str, np.ndarray], owner: Any
) -> tuple[int, dict[str, np.ndarray]]:
    """A Keras 2 checkpoint's format, and the `values` that were taken from it, made current."""
    version = 3 if state.MARK_OF_FORMAT_3 in children else 2
    if FORMAT in children:
        version = readable(children[FORMAT].value(), STATE_FORMAT, "the checkpoint")
    if version == STATE_FORMAT:
        return version, values
    carried, step = [name for name in children if "@" in name], children["step"].value()
    # A SavedModel tied no tally to its variable.
    has_tallies = STAMP in children and "added_0" not in children
    if has_tallies and np.array_equal(children[STAMP].value(), step):
        for name in carried:
            children[name].consume(owner)
        return version, {name: x for name, x in values.items() if name not in carried}
    tallies = {f"tally_{name.partition('@')[0]}" for name in carried}
    for name, slot in children["step"].parent("step").slots() if owner.storage.params else ():
        if name in tallies:  # TensorFlow would restore it over the carried scalar.
            slot.consume(owner)
    values = values | {name: children[name].value() for name in carried}
    return version, values | {STAMP: np.full(step.shape, -1)}


def tells_its_spec(saved_table: np.ndarray | None) -> bool:
    """Before format 4, a table had columns only for the settings that were written."""
    if saved_table is None:
        return False
    tags = saved_table[..., table.TAG, :]
    return bool((np.abs(tags[..., 0]) == table.tag("lr")).all() and (tags < 0).any())


def warn_of_rate(saved: float, nominal: float) -> None:
    warnings.warn(
        f"the run goes on at its saved rate of {saved:g}, and the spec says {nominal:g}. "
        "This state does not tell whether a callback wrote that rate or its spec was another. "
        f"For the spec's, set optimizer.learning_rate = {nominal:g}.",
        OptiframeWarning,
        stacklevel=2,
    )


def legacy_pickle(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Today's pickled state of a Keras 2 optimizer, from the second release's attributes."""
    storage = attributes["storage"]
    plan = storage.plan
    options = {
        "spec": plan.spec,
        "name": attributes["_name"],
        "_layer_types": attributes["_layer_types"],
        "_members": storage.members,
    }
    return {
        "format": STATE_FORMAT,
        "options": options,
        "rate_source": getattr(storage, "rate_source", None),
        "variables": storage.params,
        "infos": pickles.described(plan.described, plan.is_earlier),
        "values": [*(x.numpy() for x in attributes["_weights"]), *storage.waiting],
        "settings": {} if storage.params else storage.early_settings,
    }
