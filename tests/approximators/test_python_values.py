"""A compiled network and loss follow the Python values that they read, as on torch."""

import numpy as np
import pytest

from optiframe import Approximator, Ensemble
from support import networks

X, Y = networks.data(4)
STILL = {"name": "sgd", "lr": 0}


def test_a_loss_sees_its_variables_change_and_is_compiled_only_then(kind):
    factor, settings, traces = 1.0, {"shift": 0.0}, []

    def loss(outputs, target, note=traces.append):
        note(None)
        return factor * (outputs - target) ** 2 + settings["shift"]

    model = Approximator(networks.mlp(kind), optimizer=STILL, loss=loss)
    first = model.fit(X, Y).loss[0]
    factor = 3.0
    assert model.fit(X, Y).loss[0] == pytest.approx(3 * first)
    settings["shift"] = 2.0
    assert model.fit(X, Y).loss[0] == pytest.approx(3 * first + 2)
    traces.clear()
    model.fit(X, Y)
    assert len(traces) == (kind == "torch")


def test_only_the_attributes_that_a_loss_reads_make_it_compile_again(kind):
    traces = []

    class Agent:
        def __init__(self):
            self.steps, self.factor, self.settings = 0, 1.0, {}

        def weight(self):
            return self.factor * self.settings.get("more", 1)

        def loss(self, outputs, target):
            traces.append(None)
            return self.weight() * (outputs - target) ** 2

    agent = Agent()
    model = Approximator(networks.mlp(kind), optimizer=STILL, loss=agent.loss)
    first = model.fit(X, Y).loss[0]
    agent.steps, before = 1, len(traces)
    model.fit(X, Y)
    assert len(traces) - before == (kind == "torch")
    agent.factor = 2.0
    assert model.fit(X, Y).loss[0] == pytest.approx(2 * first)
    agent.settings["more"] = 3
    assert model.fit(X, Y).loss[0] == pytest.approx(6 * first)


def in_keras():
    import keras

    class Scale(keras.layers.Layer):
        factor = 1.0

        def call(self, x):
            return x * self.factor

    return keras.Sequential([keras.Input((3,)), keras.layers.Dense(2), Scale()])


def in_nnx():
    from flax import nnx

    class Scale(nnx.Module):
        factor = 1.0

        def __call__(self, x):
            return x * self.factor

    return nnx.Sequential(nnx.Linear(3, 2, rngs=nnx.Rngs(0)), Scale())


@pytest.mark.parametrize("make", [in_keras, in_nnx])
def test_a_network_sees_its_attributes_change(make):
    model = Approximator(make)
    first = model.predict(X)
    for factor in (2.0, 4.0):
        model.network.layers[-1].factor = factor
        np.testing.assert_array_equal(model.predict(X), factor * first)


def test_a_keras_layer_that_is_frozen_later_is_refused():
    model = Approximator(in_keras)
    model.fit(X, Y)
    model.network.layers[0].trainable = False
    with pytest.raises(ValueError, match="`trainable` has changed"):
        model.fit(X, Y)


def test_nnx_members_need_a_seed():
    with pytest.raises(ValueError, match="parameter named seed"):
        Ensemble(in_nnx, 2)


def test_a_loaded_normalization_layer_computes_with_the_loaded_statistics(tmp_path):
    import keras

    def made(data):
        def make():
            scaler = keras.layers.Normalization()
            scaler.adapt(data)
            return keras.Sequential([keras.Input((3,)), scaler, keras.layers.Dense(2)])

        return Approximator(make)

    model, other = made(X), made(5 * X)
    model.save(tmp_path / "run")
    other.predict(X)
    other.load(tmp_path / "run")
    np.testing.assert_array_equal(other.predict(X), model.predict(X))
