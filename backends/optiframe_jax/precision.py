"""JAX in one precision for a while."""

import contextlib
from collections.abc import Iterator

import jax


def full_products() -> contextlib.AbstractContextManager[None]:
    """Unless asked, a GPU multiplies float32 matrices in TF32, and a TPU in bfloat16."""
    asked: contextlib.AbstractContextManager[None] = jax.default_matmul_precision("highest")
    return asked


@contextlib.contextmanager
def precision(dtype: str) -> Iterator[None]:
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", dtype == "float64")
    try:
        with full_products():
            yield
    finally:
        jax.config.update("jax_enable_x64", before)
