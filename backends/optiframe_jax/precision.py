"""JAX in one precision for a while."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def precision(dtype: str) -> Iterator[None]:
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", dtype == "float64")
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", before)
