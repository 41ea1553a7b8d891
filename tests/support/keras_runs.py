"""One weight under our optimizer, in either generation of Keras."""

import importlib

import keras
import numpy as np
import pytest

from optiframe import to_keras

ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
IS_KERAS_2 = keras.__version__.startswith("2")
each_generation = pytest.mark.parametrize(
    "legacy",
    [True] if IS_KERAS_2 else [False, True] if ON_TENSORFLOW else [False],
    ids=lambda legacy: "keras2" if legacy else "keras3",
)


def library(legacy):
    return importlib.import_module("tf_keras") if legacy and not IS_KERAS_2 else keras


def loss_scaled(optimizer, legacy):
    return library(legacy).mixed_precision.LossScaleOptimizer(optimizer)


def output_as_loss(_, output):
    return output


class Run:
    """The weight starts at 1, and its gradient is the input."""

    def __init__(self, spec, legacy, wrap=None, dtype="float32", **options):
        lib = library(legacy)
        layer = lib.layers.Dense(1, use_bias=False, kernel_initializer="ones", dtype=dtype)
        self.model = lib.Sequential([lib.Input((1,)), layer])
        self.optimizer, self.legacy = to_keras(spec, legacy=legacy), legacy
        outermost = wrap(self.optimizer, legacy) if wrap else self.optimizer
        self.model.compile(outermost, output_as_loss, **options)
        (self.variable,) = self.model.trainable_variables

    @property
    def weight(self):
        return float(self.model.get_weights()[0].item())

    def build(self):
        self.optimizer.build([self.variable])
        return self

    def apply(self, steps=1, gradient=1.0):
        for _ in range(steps):
            self.optimizer.apply_gradients([(np.full((1, 1), gradient, "float32"), self.variable)])
        return self.weight

    def fit(self, steps=1, gradient=1.0, **options):
        x = np.full((steps, 1), gradient, "float32")
        self.model.fit(x, np.zeros_like(x), batch_size=1, verbose=0, **options)
        return self.weight

    def state(self):
        variables = self.optimizer.weights if self.legacy else self.optimizer.variables
        return [np.array(x.numpy()) for x in variables]
