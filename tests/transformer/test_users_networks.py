"""What a network of the user's own may hold, and what training does to it."""

import copy

import numpy as np
import pytest

from support import transformer as dt

DATA = dt.data()


def test_an_nnx_module_stays_as_it_was_and_all_its_state_is_carried(tmp_path):
    import jax.numpy as jnp
    from flax import nnx

    class Network(nnx.Module):
        def __init__(self):
            self.head = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
            self.bare, self.calls = jnp.zeros(()), nnx.Variable(0)
            self.tree = nnx.Variable({"scale": jnp.ones(2)})

        def __call__(self, inputs, training=False):
            assert not training
            self.bare, self.calls.value = self.bare + 1, self.calls.value + 1
            return self.head(inputs["observations"]) * self.tree.value["scale"]

    network = Network()
    kernel, model = network.head.kernel[...], dt.built(DATA, "jax", network=lambda _: network)
    before = model.optimizer.params
    dt.fit(model, DATA, 3)
    np.testing.assert_array_equal(network.head.kernel[...], kernel)
    model.save(tmp_path / "model")
    loaded = type(model).load(tmp_path / "model", network=lambda _: network).network
    assert (loaded.bare, loaded.calls.get_value()) == (3, 3)
    assert np.any(loaded.head.kernel[...] != kernel)
    model.optimizer.params = before
    np.testing.assert_array_equal(model.network.head.kernel[...], kernel)


def test_a_copy_shares_no_torch_module_with_its_original():
    network = dt.built(DATA, network=dt.torch_network).network
    model = dt.built(DATA, network=lambda _: network)
    twin, before = copy.deepcopy(model), dt.weights(model)
    dt.fit(twin, DATA, 2)
    np.testing.assert_equal(dt.weights(model), before)


def test_a_metric_inside_a_keras_network_follows_training():
    import keras

    class Network(keras.Model):
        def __init__(self, config):
            super().__init__()
            self.head, self.seen = keras.layers.Dense(2), keras.metrics.Sum()

        def call(self, inputs):
            self.seen.update_state(1.0)
            return self.head(inputs["observations"])

    model = dt.built(DATA, "keras", network=Network)
    model.network.seen.reset_state()
    dt.fit(model, DATA, 3)
    assert float(model.network.seen.result()) == pytest.approx(3)
