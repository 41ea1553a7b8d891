"""The variables that hold the counters and tallies, in either generation of Keras."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from optiframe.base.ops import Array, Ops
from optiframe.plan.plan import IN_A_ROW, Counters, Plan
from optiframe.state.tallies import STAMP, Columns, following_the_run

LATE_COUNTERS = ("step_high", STAMP, IN_A_ROW)
"""The counters that `build` creates. The others exist from the start."""


def dtype_name(variable: Any) -> str:
    return str(getattr(variable.dtype, "name", variable.dtype))


def read(variable: Any) -> Array:
    """The current value of a Keras 3 variable or a `tf.Variable`."""
    value = variable.value
    value = value() if callable(value) else value
    if hasattr(value, "read_value"):
        return value.read_value()
    return value.detach() if hasattr(value, "detach") else value


def write(xp: Ops, variable: Any, value: Array) -> None:
    """Give a variable a copy of `value`, in its own dtype."""
    variable.assign(xp.copy(xp.convert(value, read(variable))))


def has_lost_its_value(variable: Any) -> bool:
    """On JAX, `fit` takes the values out of the variables, and donates them to its step."""
    value = getattr(variable, "_value", 0)
    return value is None or (hasattr(value, "is_deleted") and value.is_deleted())


def assign(variable: Any, value: np.ndarray) -> None:
    """Load a value. Under a strategy, that may happen inside one replica."""
    value, tf = np.asarray(value, dtype_name(variable)), sys.modules.get("tensorflow")
    if tf and isinstance(variable, tf.Variable):
        for replica in tf.distribute.get_strategy().experimental_local_results(variable):
            replica.assign(value)
    else:
        variable.assign(value)


def unless_averaged(xp: Ops, plan: Plan, counters: Counters, active: Array) -> Array:
    """`active` for a compiled step, which sits out while the averaged weights are swapped in."""
    return xp.both(active, counters[IN_A_ROW] >= 0) if plan.has_average else active


def with_refusal(xp: Ops, plan: Plan, counters: Counters) -> Counters:
    """The counters after a compiled step, marked for `KerasStorage.return_params` if it sat out."""
    if not plan.has_average:
        return counters
    return counters | {IN_A_ROW: xp.where(counters[IN_A_ROW] < 0, -2, counters[IN_A_ROW])}


def packed(xp: Ops, value: Array, like: Any) -> Array:
    """A number as eight bytes, since a Keras 2 slot has its variable's dtype, maybe of 16 bits."""
    return xp.cast(xp.lib.bitcast(xp.real(value), xp.lib.uint8), like)


def _unpacked(xp: Ops, value: Array, like: Array) -> Array:
    if len(value.shape) > len(like.shape):
        value = xp.lib.bitcast(xp.astype(value, xp.lib.uint8), xp.wide)
    return xp.cast(value, like)


class Counts(NamedTuple):
    """The count variables. `only` picks one parameter, for a wrapper that steps them one by one."""

    counters: dict[str, Any]
    """The run's counters. They include the `LATE_COUNTERS` once the optimizer is built."""
    tallies: dict[str, Any]
    """Each tally is one vector, which is faster to read, or a variable or None per parameter."""

    def read(
        self, xp: Ops, plan: Plan, only: int | None = None, read: Callable[[Any], Array] = read
    ) -> tuple[Counters, Columns]:
        counters, columns = {name: read(x) for name, x in self.counters.items()}, {}
        for name, held in self.tallies.items():
            if isinstance(held, list):
                like = counters["step" if plan.first_columns[name].dtype.kind == "i" else "last_lr"]
                wanted = held if only is None else held[only : only + 1]
                values = [like * 0 if x is None else _unpacked(xp, read(x), like) for x in wanted]
                columns[name] = xp.lib.stack(values * (len(held) // len(wanted)), -1)
            else:
                columns[name] = read(held)
        if columns:
            follows = (counters.pop(STAMP) != counters["step"])[..., None]
            columns = following_the_run(xp, plan, counters, columns, follows)
        return counters, columns

    def writes(
        self, xp: Ops, counters: Counters, columns: Columns, only: int | None = None
    ) -> list[tuple[Any, Array]]:
        """Each variable with its new value."""
        pairs = []
        if counters and only is None:
            values = (counters | {STAMP: counters["step"]}).items()
            pairs = [(self.counters[name], x) for name, x in values if name in self.counters]
        for name, held in self.tallies.items():
            if isinstance(held, list):
                places = enumerate(held) if only is None else [(only, held[only])]
                for index, variable in (place for place in places if place[1] is not None):
                    value = columns[name][..., index]
                    is_packed = len(variable.shape) > len(value.shape)
                    pairs.append((variable, packed(xp, value, variable) if is_packed else value))
            else:
                pairs.append((held, columns[name]))
        return pairs
