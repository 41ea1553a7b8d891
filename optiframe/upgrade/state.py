"""Upgrades the optimizer's state. Each backend's `upgrade.py` applies this to its own files.

- Format 1 had one count for all parameters. It kept the scalars that a rule carries among the
  run's counters, under keys such as `mu_product@nadam0`.
- Format 2 made both into tallies of each parameter, and added written settings. On Keras and optax
  it kept the `@` counters as well, with a stamp that said whether the tallies were current.
- Format 3 changed the roles and layouts of some parameters; see `roles`.
- Format 4 added the samples of the weights, the count of skips in a row, and a summary of the
  spec. A run can start each of them afresh.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from optiframe.base import versions
from optiframe.base.ops import NUMPY
from optiframe.plan import treatment
from optiframe.plan.plan import IN_A_ROW, STEP, Counters, Plan
from optiframe.rules import Scalars
from optiframe.state import progress
from optiframe.upgrade import roles

MARK_OF_FORMAT_3 = "roles_of_format_3"
"""Keras and optax state had no version. Format 3 added an array of this name if roles mattered."""


def portable(saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """Upgrade what `Optimizer.state_dict` gave. `format` keeps its old value, for messages."""
    version = versions.readable(saved["format"], versions.STATE_FORMAT, "the state")
    if version == versions.STATE_FORMAT:
        return {"is_pinned": False, **saved}
    step = saved["counters"]["step"]
    counters = {IN_A_ROW: np.zeros(np.shape(step), int).tolist(), **saved["counters"]}
    new = {**saved, "counters": counters, "is_pinned": roles.need_pins(version)}
    if version == 1:
        new["params"] = {name: {**x, "counts": {STEP: step}} for name, x in saved["params"].items()}
    return new


def carried_keys(plan: Plan, index: int) -> dict[str, str]:
    """For each tally that a parameter's rule carries, the key of format 1's counter."""
    if not (cohort := plan.cohort_of[index]):
        return {}
    groups = "".join(f"g{n}" for n in treatment.matching_groups(plan.spec, plan.infos[index]))
    suffix = f"@{cohort.rule.name}{cohort.host_group}{groups}"
    return {tally: name + suffix for name, tally in cohort.carried.items()}


def tallies(plan: Plan, index: int, counters: Counters) -> Scalars:
    """A parameter's tallies, from the counters of format 1."""
    if not (cohort := plan.cohort_of[index]):
        return {}
    keys, first = carried_keys(plan, index), cohort.first_tallies
    carried = {tally: counters.get(key, first[tally]) for tally, key in keys.items()}
    done = progress.updates_done(NUMPY, {"step_high": 0} | counters)
    return cohort.counts_after(NUMPY, done) | carried


def tally_columns(plan: Plan, counters: Counters) -> dict[str, np.ndarray]:
    """`tallies` for all parameters, as a vector for each tally."""
    lead = np.shape(counters["step"])
    columns = {name: np.tile(first, (*lead, 1)) for name, first in plan.first_columns.items()}
    for index in plan.trained:
        for name, value in tallies(plan, index, counters).items():
            columns[name][..., index] = value
    return columns
