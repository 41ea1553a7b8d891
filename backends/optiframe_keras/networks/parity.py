"""The parity check's network in Keras 3 or 2."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras

from optiframe.parity import task
from optiframe_keras.step.precision import precision


@contextlib.contextmanager
def network(weights: task.Weights, dtype: str) -> Iterator[tuple[Any, Callable[..., Any]]]:
    if dtype == "float64" and (framework := keras.backend.backend()) != "tensorflow":
        raise ValueError(
            f"Keras on {framework} computes its layers in float32: check with dtype float32"
        )
    with precision(dtype):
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
