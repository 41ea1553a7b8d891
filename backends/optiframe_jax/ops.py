"""The array interface on JAX."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optiframe.base.ops import NUMPY, Array, Ops, known
from optiframe.chain import Plan, progress


class JaxOps(Ops):
    """Scalars are float64 in x64 mode and float32 otherwise, so make one for each trace."""

    lib = jnp
    fuses = True

    def __init__(self) -> None:
        self.wide = jax.dtypes.canonicalize_dtype(jnp.float64)
        self.integer = jax.dtypes.canonicalize_dtype(jnp.int64)
        self.narrow = self.integer.itemsize < 8

    def branch(self, flag: Array, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        return jax.lax.cond(flag, then, otherwise)

    def sum_squares(self, x: Array) -> Array:
        # XLA would share `x * x` with a rule's own, and so write it to memory.
        return jnp.sum(jnp.square(jax.lax.optimization_barrier(x)))

    def full(self, shape: Sequence[int] | None, value: float, like: Array) -> Array:
        if shape is None:
            return jnp.full_like(like, value, dtype=like.dtype)  # Keeps the sharding.
        return jnp.full(tuple(shape), value, like.dtype)

    def copy(self, x: Array) -> Array:
        return jnp.array(x, dtype=x.dtype, copy=True)

    def call(self, function: Callable[[Any], Any], index: Array) -> Array:
        if known(index):
            return float(function(index))
        try:
            return jnp.asarray(function(index), self.wide)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            # The function is plain Python, so it is called when the compiled step runs.
            return jax.pure_callback(
                lambda n: NUMPY.call(function, n).astype(self.wide),
                jax.ShapeDtypeStruct(index.shape, self.wide),
                index,
                vmap_method="expand_dims",
            )


def report_skip(plan: Plan, skipped: Array) -> None:
    """While tracing, a warning is not worth a call to the host in each step; an error is."""
    if not isinstance(skipped, jax.core.Tracer):
        progress.report_skip(
            plan, 0 if plan.spec.on_nonfinite == "ignore" else int(np.asarray(skipped).max())
        )
    elif plan.spec.on_nonfinite == "raise":
        report = functools.partial(report_skip, plan)
        jax.lax.cond(skipped > 0, lambda: jax.debug.callback(report, skipped), lambda: None)


def like(new: Array, old: Array) -> Array:
    """A copy of `new` with the dtype of `old` and, if `old` is committed, its sharding."""
    copy = jnp.array(new, jnp.result_type(old), copy=True)
    placed = not isinstance(old, jax.core.Tracer) and getattr(old, "committed", False)
    return jax.device_put(copy, old.sharding) if placed else copy
