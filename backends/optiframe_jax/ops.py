"""The array interface on JAX."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from optiframe.errors import NonFiniteError
from optiframe.ops import NUMPY, Array, Ops, known


class JaxOps(Ops):
    """Scalars are float64 in x64 mode and float32 otherwise, so make one for each trace."""

    lib = jnp
    fuses = True

    def __init__(self) -> None:
        self.wide = jax.dtypes.canonicalize_dtype(jnp.float64)
        self.integer = jax.dtypes.canonicalize_dtype(jnp.int64)

    def cond(self, condition: Array, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        if known(condition):
            return then() if condition else otherwise()
        return jax.lax.cond(condition, then, otherwise)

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
        except (
            jax.errors.JAXTypeError,
            jax.errors.JAXIndexError,
        ):  # Plain Python: ask it at run time.
            return jax.pure_callback(
                lambda n: NUMPY.call(function, n).astype(self.wide),
                jax.ShapeDtypeStruct(index.shape, self.wide),
                index,
                vmap_method="expand_dims",
            )


def raise_if(failed: Array) -> None:
    """Raise now if `failed` is known, or else when the compiled step runs."""

    def check(failed: Any) -> None:
        if failed:
            raise NonFiniteError

    if isinstance(failed, jax.core.Tracer):
        jax.lax.cond(failed, lambda: jax.debug.callback(check, failed), lambda: None)
    else:
        check(failed)
