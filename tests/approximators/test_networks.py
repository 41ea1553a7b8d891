"""Networks beyond the perceptron: several inputs and outputs, frozen parts, recurrence."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

import support
from optiframe import Approximator, Ensemble, OptiframeWarning
from optiframe_torch import batching
from support.networks import data, forward, mlp, some_weights

X, Y = data(8)
SEQUENCES = np.random.default_rng(0).normal(size=(8, 4, 3))
SGD = {"name": "sgd", "lr": 0.1}
ADAMW = {"name": "adamw", "lr": 0.1, "weight_decay": 0.5}


def two_heads(framework):
    """(state, action) -> (a(state) + table[action], scale * b(state)), where a is frozen."""
    if framework == "torch":

        class Heads(nn.Module):
            def __init__(self):
                super().__init__()
                self.a = nn.Linear(3, 2).requires_grad_(False)
                self.table, self.b = nn.Embedding(4, 2), nn.Linear(3, 1)

            def forward(self, state, action, scale=1.0):
                return self.a(state) + self.table(action), scale * self.b(state).squeeze()

        return Heads, ADAMW
    if framework == "keras":
        import keras

        class Heads(keras.Model):
            def __init__(self):
                super().__init__()
                self.a = keras.layers.Dense(2, trainable=False)
                self.table, self.b = keras.layers.Embedding(4, 2), keras.layers.Dense(1)

            def call(self, state, action, scale=1.0):
                return self.a(state) + self.table(action), scale * self.b(state)[:, 0]

        return Heads, ADAMW
    from flax import linen

    class Heads(linen.Module):
        @linen.compact
        def __call__(self, state, action, scale=1.0):
            first = linen.Dense(2, name="a")(state) + linen.Embed(4, 2)(action)
            return first, scale * linen.Dense(1)(state).squeeze()

    return Heads, ADAMW | {"groups": [{"match": ["a"], "frozen": True}]}


def test_several_inputs_and_outputs_with_a_frozen_layer(framework):
    make, spec = two_heads(framework)
    model, actions = Ensemble(make, 2, optimizer=spec, n_fit_targets=2), np.arange(8) % 4
    if framework != "torch":
        with pytest.raises(RuntimeError, match="pass input_shape"):
            model.get_weights()
    assert [x.shape for x in model.predict(X[0], 3)] == [(2, 2), (2,)]
    start = some_weights(2, 20).astype("f")
    model.set_weights(start)
    first = np.stack([forward(w[:8], X, (3, 2)) + w[8:16].reshape(4, 2)[actions] for w in start])
    second = np.stack([2 * forward(w[16:], X, (3, 1))[:, 0] for w in start])
    doubled = {"network_kwargs": {"scale": 2.0}}
    outputs = model.predict(X[:1], actions[:1], **doubled)
    assert [x.shape for x in outputs] == [(2, 1, 2), (2, 1)]
    assert_allclose(outputs[0], first[:, :1], atol=1e-5)
    assert_allclose(model.diff(X[0], 0, idx=0)[2], [*[0] * 16, *X[0], 1], atol=1e-6)
    model.fit(X, actions, Y, Y[:, 0], **doubled)
    expected = ((first - Y) ** 2).mean((1, 2)) + ((second - Y[:, 0]) ** 2).mean(1)
    assert_allclose(model.loss_fit, expected, rtol=1e-5)
    assert_array_equal(model.get_weights() != start, [np.arange(20) >= 8] * 2)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gru = nn.BatchNorm1d(4, affine=False), nn.GRU(3, 2, batch_first=True)
        self.double()

    def forward(self, x):
        return self.gru(self.norm(x))[1][0]


def equals_a_member_trained_apart(make, x, tolerance):
    options = {"optimizer": SGD, "batch_size": 4}
    ensemble, apart = (
        Ensemble(make, 2, seed=[0, 1], **options),
        Approximator(make, seed=1, **options),
    )
    for model in (ensemble, apart):
        history = model.fit(x, Y, n_epochs=2)
    assert history.loss[1] < history.loss[0]
    assert_allclose(ensemble.predict(x)[1], apart.predict(x), atol=tolerance)
    return ensemble


def test_a_torch_gru_runs_in_a_loop_with_one_notice():
    with pytest.warns(OptiframeWarning, match="members run in a loop") as caught:
        ensemble = equals_a_member_trained_apart(Recurrent, SEQUENCES, 1e-12)
    assert len(caught) == 1 and not ensemble.vectorised
    jacobian, start = ensemble.diff(SEQUENCES[:2]), ensemble.get_weights()
    before, change = ensemble.predict(SEQUENCES[:2]), 1e-7 * some_weights(*start.shape)
    ensemble.set_weights(start + change)
    expected = np.einsum("mbow,mw->mbo", jacobian, change)
    assert_allclose(ensemble.predict(SEQUENCES[:2]) - before, expected, atol=1e-13)


@pytest.mark.long
def test_a_keras_gru_which_xla_cannot_compile_once_vectorised():
    import keras
    import tensorflow as tf

    def make():
        return keras.Sequential([keras.Input((4, 3)), keras.layers.GRU(2)])

    ensemble, network = Ensemble(make, 2, optimizer=SGD), make()
    weights = ensemble.parameters()
    network.set_weights([x.numpy()[1] for x in weights])
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((network(SEQUENCES) - Y.astype("f")) ** 2)
    ensemble.fit(SEQUENCES, Y)
    grads = tape.gradient(loss, network.weights)
    for ours, start, grad in zip(weights, network.weights, grads, strict=True):
        assert_allclose(ours.numpy()[1], start.numpy() - 0.1 * grad.numpy(), atol=1e-6)


def test_a_jax_callback_runs_in_a_loop():
    import jax
    from flax import linen

    class Calling(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.Dense(2)(jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, "f"), x))

    with pytest.warns(OptiframeWarning, match="members run in a loop"):
        equals_a_member_trained_apart(Calling, X.astype("f"), 1e-5)


class Odd(nn.Module):
    """Tied weights, a view across the batch, and a buffer that is replaced."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 2)
        self.second.weight = self.first.weight
        self.register_buffer("level", torch.zeros(3))
        self.double()

    def forward(self, x):
        x = self.second(self.first(x).view(-1).tanh().view(-1, 3))
        if self.training:
            self.level = self.level + 0.1 * x.detach().mean(0)
        return self.last(x - self.level)


@pytest.mark.parametrize("direct", [True, False])
def test_odd_modules_stay_vectorised(direct, monkeypatch):
    assert batching.DIRECT
    monkeypatch.setattr(batching, "DIRECT", direct)
    assert equals_a_member_trained_apart(Odd, X, 1e-12).weights_size == 23
    assert equals_a_member_trained_apart(Odd, X, 1e-12).vectorised
    single = Approximator(Odd)
    single.fit(X, Y)
    assert single.network.level.all() and not single.network.training


def test_a_lazy_torch_module_waits_for_data_and_keeps_a_written_rate():
    model = Approximator(lambda: nn.LazyLinear(2))
    model.set_learning_rate(0.25)
    model.fit(X, Y)
    assert model.weights_size == 8 and model.optimizer.metrics["lr"] == 0.25
    with pytest.raises(ValueError, match=r"fails on samples shaped \(2,\)"):
        model.predict(Y)


def test_batched_settles_what_a_vector_is():
    model = Approximator(lambda: nn.Sequential(nn.Unflatten(0, (-1, 1)), nn.Linear(1, 2)))
    assert model.predict(X[:, 0], batched=True).shape == (8, 2)


def test_keras_losses_regularizers_and_constraints():
    import keras

    def make(**options):
        inputs = [keras.Input((2,)), keras.Input((1,))]
        joined = keras.layers.Concatenate()(inputs)
        return keras.Model(inputs, keras.layers.Dense(2, dtype="float64", **options)(joined))

    model = Approximator(
        lambda: make(kernel_regularizer=keras.regularizers.L2(0.5)),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    start, labels = some_weights(8), np.arange(8) % 2
    model.set_weights(start)
    model.fit(X[:, :2], X[:, 2:], labels)
    logits = forward(start, X, (3, 2))
    entropy = (np.log(np.exp(logits).sum(1)) - logits[np.arange(8), labels]).mean()
    assert model.loss_fit == pytest.approx(entropy + 0.5 * (start[:6] ** 2).sum(), rel=1e-5)
    with pytest.raises(ValueError, match="has a constraint"):
        Approximator(lambda: make(kernel_constraint="non_neg"))


def test_long_epochs_on_jax_equal_torch(float64):
    """JAX runs 16 steps in one call; 67 rows make such calls and single steps."""
    x, y = data(67)
    models = [
        Ensemble(mlp(kind), 2, optimizer=ADAMW, batch_size=2, input_shape=(3,), seed=0)
        for kind in ("torch", "linen")
    ]
    for model in models:
        model.set_weights(some_weights(2, 32))
        model.fit(x, y, weights=np.arange(67) % 3)
    assert_allclose(models[1].get_weights(), models[0].get_weights(), atol=1e-8)
    assert_allclose(models[1].loss_fit, models[0].loss_fit, atol=1e-8)


_ON_ANOTHER_BACKEND = """
import keras, numpy as np, optiframe, warnings
warnings.simplefilter("error", optiframe.OptiframeWarning)
x = np.random.default_rng(0).normal(size=(16, 3))
def make(rate=0.0):
    layers = keras.layers
    return keras.Sequential([layers.Dense(4), layers.BatchNormalization(), layers.Dropout(rate)])
options = dict(optimizer={"name": "sgd", "lr": 0.1}, batch_size=8)
ensemble = optiframe.Ensemble(make, 2, seed=[0, 1], **options)
apart = optiframe.Approximator(make, seed=1, **options)
for model in (ensemble, apart):
    losses = model.fit(x, x[:, [0, 1, 2, 0]], n_epochs=3).loss
assert losses[2] < losses[0]
np.testing.assert_allclose(ensemble.predict(x)[1], apart.predict(x), atol=1e-5)
np.testing.assert_allclose(apart.network.predict(x, verbose=0), apart.predict(x), atol=1e-5)
still = {"name": "sgd", "lr": 0}
noisy = optiframe.Ensemble(lambda: make(0.5), 2, optimizer=still, input_shape=[3])
noisy.set_weights(np.tile(noisy.get_weights(idx=0), (2, 1)))
assert len(np.unique(noisy.fit(x, x[:, [0, 1, 2, 0]], n_epochs=2).loss)) == 4
"""


@pytest.mark.parametrize("name", ["jax", "torch"])
@pytest.mark.long
def test_keras_on_its_other_backends(name, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", name)
    subprocess.run([sys.executable, "-c", _ON_ANOTHER_BACKEND], check=True, cwd=support.ROOT)
