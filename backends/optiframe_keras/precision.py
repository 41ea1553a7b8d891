"""Keras in one precision for a while."""

import contextlib
import importlib
from collections.abc import Iterator

import keras


@contextlib.contextmanager
def precision(dtype: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if keras.backend.backend() == "jax":
            stack.enter_context(importlib.import_module("optiframe_jax.precision").precision(dtype))
        if hasattr(keras, "config"):
            keras.config.dtype_policy()  # Keras caches it on first use, which must not be ours.
        stack.callback(keras.backend.set_floatx, keras.backend.floatx())
        keras.backend.set_floatx(dtype)
        yield
