"""Comparing a spec with a library's own optimizer."""

import inspect

import numpy as np
import pytest

import optiframe
from optiframe.dialects import curves, registry
from optiframe.dialects.table import HINT, REQUIRED
from support import ROOT, make, run
from support.problem import draw, relative_error

SHAPES = {"w": (3, 4), "b": (4,)}


def distance(spec, stock, steps=24, shapes=SHAPES):
    """How far the spec on NumPy ends from `stock(start, grads)`, relative to the path."""
    start, grads = draw(steps, shapes, seed=7)
    expected = stock(start, grads)
    return relative_error(run(make("numpy", spec, start), grads), expected, start)


def rates(spec, count=70):
    return np.array([curves.value_at(optiframe.Spec(spec).lr, n) for n in range(count)])


def assert_table_matches(dialect, name, constructor, unlisted=()):
    """The table has every keyword of the real constructor, with its real default."""
    library = registry.DIALECTS[dialect]
    entry = library.entries[name]
    for key, parameter in inspect.signature(constructor).parameters.items():
        if key in ("params", "name", "kwargs", *unlisted) or entry.keys.get(key) is HINT:
            continue
        default = (
            entry.lr if key == library.rate_key and entry.has_rate_key else entry.keys[key].default
        )
        real = REQUIRED if parameter.default is parameter.empty else parameter.default
        assert default == real, f"{name}: {key}"


def subclasses_in(module, base):
    found = inspect.getmembers(module, lambda x: inspect.isclass(x) and issubclass(x, base))
    return {name for name, cls in found if cls is not base and not inspect.isabstract(cls)}


def assert_covers(dialect, names, count, wrappers=()):
    """Each name is read or has a reason, and the docs say how many are read."""
    library = registry.DIALECTS[dialect]
    read = names & {*library.entries, *wrappers}
    assert names - read <= library.refused.keys()
    for name in names - read:
        with pytest.raises(optiframe.SpecError, match=f"{name} cannot be a spec: [a-z]"):
            optiframe.Spec({"dialect": dialect, "name": name})
    assert f"{len(read)} of {len(names)}" == count
    assert f"| {count} |" in (ROOT / "docs" / "differences.md").read_text()
