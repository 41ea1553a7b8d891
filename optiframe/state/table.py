"""Holds the written settings in one array, so that writing any of them recompiles nothing.

The frameworks' own checkpoints keep this table, and a run may go on under a spec with other
settings. So its shape rarely depends on the spec, and each column has two hashes: of the setting's
key, and of its value in the spec. A written value counts only while the spec has that same value.
"""

import functools
import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from optiframe.base.ops import NUMPY, Array, Ops
from optiframe.plan.plan import Plan
from optiframe.spec import Spec
from optiframe.state import resuming
from optiframe.state.written import Settings, Written, flagged, simplest

TAG, BASIS, VALUE, COMPLEMENT = range(4)
"""The table's rows. `TAG` hashes the key, and is negative while the column holds the spec's own
number. `BASIS` hashes the spec's value."""
_COLUMNS = 32
"""The number of columns is the first multiple of this that holds all settings."""
_OTHERS = "an option that is no number"
_MEANING = " or ".join(["the rule", *resuming.SLOT_MEANING])
"""The keys of two further columns, which hash the rest of the spec. A group's rule may add one."""


def _hashes(text: str) -> tuple[int, int]:
    """Two numbers above 0 that float32 holds exactly."""
    digest = hashlib.sha256(text.encode()).digest()
    return 1 + int.from_bytes(digest[:3], "big"), 1 + int.from_bytes(digest[3:6], "big")


def tag(key: str) -> int:
    return _hashes(key)[0]


def any_basis(key: str) -> int:
    """The `BASIS` of a value that holds under any spec, since the spec's value was not known."""
    return _hashes(key)[1]


@functools.lru_cache(16)
def _stated(spec: Spec) -> dict[str, Any]:
    """What the spec says under the key of each column."""
    summary = resuming.summary(spec)
    options = summary["options"]
    meaning = [*map(options.get, resuming.SLOT_MEANING), *spec.rule.slots((2, 2))]
    stated = summary["settings"] | {_OTHERS: _without_reals(options), _MEANING: meaning}
    for group in spec.groups:
        meaning = [getattr(group.rule, key, None) for key in resuming.SLOT_MEANING]
        if any(x is not None for x in meaning):
            stated[f"{_MEANING} of the group {group.match}"] = meaning
    return stated


def _without_reals(data: Any) -> Any:
    if isinstance(data, dict) and "schedule" not in data:
        return {key: _without_reals(x) for key, x in data.items() if x or isinstance(x, float)}
    if isinstance(data, list):
        return [_without_reals(item) for item in data]
    return "a number" if isinstance(data, (float, dict)) or data == resuming.UNSAVED else data


def _stated_by(plan: Plan) -> dict[str, Any]:
    # The cache would keep the tracers of a traced spec alive.
    return _stated.__wrapped__(plan.spec) if plan.spec.is_traced else _stated(plan.spec)


@functools.lru_cache(1024)
def _basis(text: str) -> int:
    """Hash JSON text. Numbers are rounded to 32 bits, as `inject_hyperparams` hands them back."""
    with np.errstate(over="ignore"):
        rounded = json.loads(text, parse_float=lambda number: float(np.float32(number)))
    return _hashes(json.dumps(rounded, sort_keys=True))[0]


def bases(plan: Plan) -> dict[str, int]:
    """Each column's `BASIS` under this plan. A traced setting has none of its own."""
    unknown = {x.key for x in plan.moving if x.is_traced}
    if plan.spec.is_traced:
        unknown.add(_OTHERS)
    return {
        key: any_basis(key) if key in unknown else _basis(json.dumps([key, value]))
        for key, value in _stated_by(plan).items()
    }


def to_table(plan: Plan, settings: Mapping[str, Any], lead: tuple[int, ...] = ()) -> np.ndarray:
    """Build the table. Its columns follow `plan.settings`, so the first is the rate's."""
    table = np.zeros((*lead, 4, -(-len(plan.settings) // _COLUMNS) * _COLUMNS))
    for column, (key, basis) in zip(range(table.shape[-1]), bases(plan).items(), strict=False):
        value = settings.get(key, plan.nominals.get(key, 0.0))
        cells = (tag(key) if key in settings else -tag(key), basis, value, 1 - value)
        for row, cell in enumerate(cells):
            table[..., row, column] = cell
    return table


def aligned(xp: Ops, plan: Plan, table: Array) -> Array:
    """The table with one column for each of `plan.settings`, zero unless a written value counts."""
    every = bases(plan)
    rows = [(tag(key), every[key], any_basis(key)) for key in plan.settings]
    columns = np.array(rows).T[..., None]
    wanted, own, anyones = (xp.constant(x, table.dtype, table) for x in columns)
    found = table[..., BASIS, None, :]
    holds = (found == own) | (found == anyones) | (own == anyones)
    counts = (table[..., TAG, None, :] == wanted) & holds
    return xp.sum(xp.where(counts[..., None, :, :], table[..., None, :], 0.0), -1)[..., 0]


def _columns(table: np.ndarray) -> dict[int, np.ndarray]:
    """The table's columns by their tags. For an ensemble, they are the first member's."""
    return {int(abs(x[TAG])): x for x in table.reshape(-1, *table.shape[-2:])[0].T if x[TAG]}


def require_same_meaning(saved: np.ndarray, now: np.ndarray) -> None:
    """Raise if the slots saved with the table `saved` mean something else under the table `now`."""
    if (ours := _columns(now).get(tag(_MEANING))) is not None:
        _require_meaning(_MEANING, _columns(saved).get(tag(_MEANING)), ours[BASIS])


def _require_meaning(key: str, saved: np.ndarray | None, basis: int) -> None:
    if saved is not None and saved[BASIS] != basis:
        sentence = f"{key} has changed"
        resuming.require_same_meaning(dict.fromkeys(resuming.SLOT_MEANING, sentence))


def spec_changes(plan: Plan, table: np.ndarray) -> resuming.Changes:
    """`resuming.changes`, as far as a table tells of the spec that it was made under."""
    return Statement.of(plan).changes(table)


class Statement(NamedTuple):
    """A spec's values, for compiled code to keep. Keeping a plan would keep its tracers alive."""

    bases: dict[str, int]
    settings: dict[str, Any]
    """Each setting's number, or its schedule as data, by key."""

    @classmethod
    def of(cls, plan: Plan) -> "Statement":
        stated = _stated_by(plan)
        schedules = {x.key: stated[x.key] for x in plan.moving if x.is_scheduled}
        return cls(bases(plan), plan.nominals | schedules)

    def changes(self, table: np.ndarray) -> resuming.Changes:
        columns, sentences = _columns(table), {}
        for key, basis in self.bases.items():
            saved = columns.get(tag(key))
            if key.startswith(_MEANING):
                _require_meaning(key, saved, basis)
            if saved is None:
                if key in self.settings and tag(_OTHERS) in columns:
                    sentences[key] = resuming.sentence(key, "not set", self.settings[key])
            elif saved[BASIS] == basis or any_basis(key) in (saved[BASIS], basis):
                continue
            elif key in self.settings:
                sentences[key] = resuming.sentence(key, _was(saved), self.settings[key])
            else:
                sentences[key] = f"{key} has changed"
        return resuming.Changes(frozenset(sentences.keys() & self.settings.keys()), sentences)


def _was(saved: np.ndarray) -> Any:
    value = as_typed(saved[VALUE])
    return f"written as {value}" if saved[TAG] > 0 else value


def from_table(plan: Plan, table: np.ndarray) -> Settings:
    exact = np.vectorize(as_typed) if table.itemsize < 8 else lambda value, _: value
    table = aligned(NUMPY, plan, table)
    return {
        key: simplest(exact(table[..., VALUE, column], table[..., COMPLEMENT, column]))
        for column, key in enumerate(plan.settings)
        if table[..., TAG, column].any()
    }


def as_typed(value: Any, complement: Any = None) -> float:
    """The number as a person typed it: 0.999 for the 0.9990000128746033 that 32 bits give back."""
    short = float(str(np.float32(value)))
    if complement is None or not 0.5 < short <= 1:
        return short
    return short if np.float32(1 - short) == np.float32(complement) else 1 - as_typed(complement)


def read_table(xp: Ops, plan: Plan, table: Array, rate: Array = None) -> Written:
    """Read the table in a compiled step. The host's `rate` counts unless the table has a rate."""
    return read_aligned(xp, plan, aligned(xp, plan, xp.real(table)), rate)


def read_aligned(xp: Ops, plan: Plan, table: Array, rate: Array = None) -> Written:
    flags, nominals = table[..., TAG, :] > 0, np.array([*plan.nominals.values()])

    def row(number: int, default: np.ndarray) -> dict[str, Array]:
        merged = xp.where(flags, table[..., number, :], xp.constant(default, xp.wide, table))
        return dict(zip(plan.settings, xp.unstack(merged), strict=True))

    values, places = row(VALUE, nominals), {key: i for i, key in enumerate(plan.settings)}
    asked = {key: flags[..., places[key]] for key in flagged(plan)}
    if rate is not None:
        values["lr"] = xp.where(flags[..., 0], values["lr"], xp.real(rate))
    rests = row(COMPLEMENT, 1 - nominals) if xp.narrow else {}
    return Written(values, asked, {k: x for k, x in rests.items() if plan.settings[k].is_fraction})
