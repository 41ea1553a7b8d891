"""The warning for a schedule whose unit is never advanced, from eager and from compiled code.

`advance` often follows `update` in the same compiled function. So `update` leaves only a mark in
the trace, and whether that becomes a call to the host is decided when the whole is compiled.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from optiframe.base.ops import Array
from optiframe.chain import Counters
from optiframe.chain.progress import UnitWatch

_mark = Primitive("optiframe_watch_units")
"""From whether each unit is stuck, zeros. They are added to the units, which the update needs,
or they would be dropped."""


def watched(watch: UnitWatch, counters: Counters) -> Counters:
    """The same numbers."""
    if not (units := tuple(watch.waiting)):
        return counters
    step = counters["step"]
    if not any(isinstance(counters[name], jax.core.Tracer) for name in ("step", *units)):
        watch.look(counters)
        return counters
    stuck = jnp.stack([watch.is_stuck(counters, x) & (step == watch.PATIENCE) for x in units])
    zeros = _mark.bind(stuck, watch=watch, units=units)
    return counters | {unit: counters[unit] + zeros[i] for i, unit in enumerate(units)}


def _warn(stuck: Array, *, watch: UnitWatch, units: tuple[str, ...]) -> Array:
    watch.warn([unit for unit, flag in zip(units, np.asarray(stuck), strict=True) if flag])
    return np.zeros(len(units), np.int32)


def _lowered(context: Any, stuck: Any, *, watch: UnitWatch, units: tuple[str, ...]) -> Any:
    is_exported = getattr(context.module_context.lowering_parameters, "for_export", False)

    def zeros(stuck: Array) -> Array:
        result = jnp.zeros_like(stuck, jnp.int32)
        if is_exported or not watch.waiting:
            return result
        # An impure callback would make each call of the step ten times as slow to start.
        warn = functools.partial(_warn, watch=watch, units=units)
        call = functools.partial(jax.pure_callback, warn, result, stuck)
        return jax.lax.cond(stuck.any(), lambda: result + call(), lambda: result)

    return mlir.lower_fun(zeros, multiple_results=False)(context, stuck)


def _batched(values: Any, axes: Any, **options: Any) -> tuple[Array, None]:
    return _mark.bind(values[0].any(axes[0]), **options), None


_mark.def_impl(lambda stuck, **options: jnp.asarray(_warn(stuck, **options)))
_mark.def_abstract_eval(lambda stuck, **_: stuck.update(dtype=np.dtype("int32")))
batching.primitive_batchers[_mark] = _batched
mlir.register_lowering(_mark, _lowered)
