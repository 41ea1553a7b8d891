"""The parity check's network in Keras 3 or 2."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import keras

from optiframe.parity import task


@contextlib.contextmanager
def network(weights: task.Weights, dtype: str) -> Iterator[tuple[Any, Callable[..., Any]]]:
    with contextlib.ExitStack() as stack:
        framework = keras.backend.backend()
        if framework == "jax":
            stack.enter_context(
                importlib.import_module("optiframe_jax.networks.parity").precision(dtype)
            )
        if dtype == "float64" and framework != "tensorflow":
            raise ValueError(
                f"Keras on {framework} computes its layers in float32: check with dtype float32"
            )
        if hasattr(keras, "config"):
            keras.config.dtype_policy()  # Keras caches it on first use, which must not be ours.
        stack.callback(keras.backend.set_floatx, keras.backend.floatx())
        keras.backend.set_floatx(dtype)
        options = {"kernel_initializer": "zeros", "dtype": dtype}
        layers = [
            keras.Input((task.PIXELS,), dtype=dtype),
            keras.layers.Dense(task.WIDTH, name="hidden", **options),
            keras.layers.LayerNormalization(epsilon=task.NORM_EPS, name="norm", dtype=dtype),
            keras.layers.Activation("tanh", dtype=dtype),
            keras.layers.Dense(task.CLASSES, name="head", **options),
        ]
        model = keras.Sequential(layers, name="digits")
        model.set_weights([x.astype(dtype) for x in weights.values()])
        loss = keras.losses.CategoricalCrossentropy(from_logits=True)
        yield model, lambda model, x, y: loss(y, model(x))
