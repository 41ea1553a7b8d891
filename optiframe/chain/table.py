"""The written settings as one array, so that a compiled step is the same code whichever they are.

The frameworks' own checkpoints keep it, and a run may go on under a spec with other settings. So
its shape rarely depends on the spec, and each column says whose it is, by a hash of the key.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from optiframe.base.ops import NUMPY, Array, Ops
from optiframe.chain.plan import Plan
from optiframe.chain.written import Settings, Written, flagged, simplest

TAG, SECOND_TAG, VALUE, COMPLEMENT = range(4)
"""The rows. The tags of a column that holds no written setting are 0."""
_COLUMNS = 32
"""Or the next multiple that has room."""


def tags(key: str) -> tuple[int, int]:
    """Two numbers above 0 that float32 holds exactly."""
    digest = hashlib.sha256(key.encode()).digest()
    return 1 + int.from_bytes(digest[:3], "big"), 1 + int.from_bytes(digest[3:6], "big")


def to_table(plan: Plan, settings: Mapping[str, Any], lead: tuple[int, ...] = ()) -> np.ndarray:
    """Its columns are in the order of `plan.settings`, so the first is the rate's."""
    table = np.zeros((*lead, 4, -(-len(plan.settings) // _COLUMNS) * _COLUMNS))
    for column, key in enumerate(plan.settings):
        if key in settings:
            for row, value in enumerate((*tags(key), settings[key], 1 - settings[key])):
                table[..., row, column] = value
    return table


def aligned(xp: Ops, plan: Plan, table: Array) -> Array:
    """With a column for each of `plan.settings`, whichever spec it was written under."""
    wanted = xp.constant(np.array([*map(tags, plan.settings)]).T[..., None], table.dtype, table)
    first, second = (table[..., row, None, :] == wanted[row] for row in (TAG, SECOND_TAG))
    found = xp.where((first & second)[..., None, :, :], table[..., None, :], 0.0)
    return xp.sum(found, -1)[..., 0]


def from_table(plan: Plan, table: np.ndarray) -> Settings:
    exact = np.vectorize(as_typed) if table.itemsize < 8 else lambda value, _: value
    table = aligned(NUMPY, plan, table)
    return {
        key: simplest(exact(table[..., VALUE, column], table[..., COMPLEMENT, column]))
        for column, key in enumerate(plan.settings)
        if table[..., TAG, column].any()
    }


def as_typed(value: Any, complement: Any = None) -> float:
    """0.999 for the 0.9990000128746033 that comes back from 32 bits."""
    short = float(str(np.float32(value)))
    if complement is None or not 0.5 < short <= 1:
        return short
    return short if np.float32(1 - short) == np.float32(complement) else 1 - as_typed(complement)


def read_table(xp: Ops, plan: Plan, table: Array, rate: Array = None) -> Written:
    """In a compiled step. `rate` is a host's variable, which counts unless the table has one."""
    table, nominals = aligned(xp, plan, xp.real(table)), np.array([*plan.nominals.values()])
    flags = table[..., TAG, :] > 0

    def row(number: int, default: np.ndarray) -> dict[str, Array]:
        merged = xp.where(flags, table[..., number, :], xp.constant(default, xp.wide, table))
        return dict(zip(plan.settings, xp.unstack(merged), strict=True))

    values, places = row(VALUE, nominals), {key: i for i, key in enumerate(plan.settings)}
    asked = {key: flags[..., places[key]] for key in flagged(plan)}
    if rate is not None:
        values["lr"] = xp.where(flags[..., 0], values["lr"], xp.real(rate))
    rests = row(COMPLEMENT, 1 - nominals) if xp.narrow else {}
    return Written(values, asked, {k: x for k, x in rests.items() if plan.settings[k].is_fraction})
