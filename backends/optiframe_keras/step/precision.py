"""Context managers that set Keras's precision temporarily."""

import contextlib
import importlib
from collections.abc import Iterator

import keras


@contextlib.contextmanager
def full_products(framework: str) -> Iterator[None]:
    """Unless asked, TensorFlow multiplies float32 matrices in TF32 on a GPU."""
    if framework != "tensorflow":
        with importlib.import_module(f"optiframe_{framework}.ops").full_products():
            yield
        return
    config = importlib.import_module("tensorflow").config.experimental
    before = config.tensor_float_32_execution_enabled()
    config.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        config.enable_tensor_float_32_execution(before)


@contextlib.contextmanager
def precision(dtype: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(full_products(keras.backend.backend()))
        if keras.backend.backend() == "jax":
            stack.enter_context(importlib.import_module("optiframe_jax.ops").precision(dtype))
        if hasattr(keras, "config"):
            keras.config.dtype_policy()  # Keras caches the policy on first use, so use it first.
        stack.callback(keras.backend.set_floatx, keras.backend.floatx())
        keras.backend.set_floatx(dtype)
        yield
