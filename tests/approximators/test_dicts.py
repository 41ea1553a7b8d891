"""Dict observations, and on each framework also with own inputs and masks."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import support
from optiframe import Approximator, CheckpointError, Ensemble
from support.networks import derivative, forward, some_weights

SGD, SIZES = {"name": "sgd", "lr": 0.1}, (3, 2)
SHAPES = {"goal": (1,), "arm": {"speed": (1,), "angle": (1,)}}
X, Y, START = some_weights(8, 3, seed=2), some_weights(8, 2, seed=3), some_weights(8)


def close(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    assert_allclose(actual, expected, rtol=0, atol=1e-10, equal_nan=False)


def observed(x):
    """The columns of `x` in the order of the sorted keys, with the keys in another order."""
    return {"goal": x[..., 2:], "arm": {"speed": x[..., 1:2], "angle": x[..., :1]}}


def in_order(tree):
    if isinstance(tree, (dict, tuple)):
        children = tree.values() if isinstance(tree, dict) else tree
        return [leaf for child in children for leaf in in_order(child)]
    return [tree]


def joining(kind):
    """A `make_network` for one dense layer on a dict's arrays, joined in the dict's own order."""
    if kind == "torch":

        class Joining(torch.nn.Linear):
            def forward(self, *inputs):
                return super().forward(torch.cat(in_order(inputs), -1))

        return lambda: Joining(*SIZES).double()
    if kind == "keras":
        import keras

        def make():
            names = ("angle", "speed", "goal")
            angle, speed, goal = (keras.Input((None, 1), dtype="float64", name=x) for x in names)
            joined = keras.ops.concatenate([angle, speed, goal], -1)
            inputs = {"goal": goal, "arm": {"speed": speed, "angle": angle}}
            return keras.Model(inputs, keras.layers.Dense(2, dtype="float64")(joined))

        return make
    import jax.numpy as jnp
    from flax import linen, nnx

    class InLinen(linen.Module):
        @linen.compact
        def __call__(self, observation):
            return linen.Dense(2, param_dtype="float64")(jnp.concatenate(in_order(observation), -1))

    class InNnx(nnx.Linear):
        def __call__(self, observation):
            return super().__call__(jnp.concatenate(in_order(observation), -1))

    if kind == "linen":
        return InLinen
    return lambda seed: InNnx(*SIZES, param_dtype="float64", rngs=nnx.Rngs(seed))


def started(**options):
    model = Approximator(joining("torch"), optimizer=SGD, seed=0, **options)
    model.set_weights(START)
    return model


def test_members_with_their_own_masked_sequences_of_dicts(kind, tmp_path):
    x, y = some_weights(2, 6, 4, 3, seed=2), some_weights(2, 6, 4, 2, seed=3)
    mask = np.arange(4) < np.array([[4, 1, 0, 3, 2, 4], [2, 2, 4, 1, 0, 3]])[..., None]
    shapes = {"goal": (None, 1), "arm": {"speed": (None, 1), "angle": (None, 1)}}
    model = Ensemble(joining(kind), 2, optimizer=SGD, input_shape=shapes)
    start = some_weights(2, 8)
    model.set_weights(start)
    padded = np.where(mask[..., None], y, np.nan)
    history = model.fit(observed(x), padded, mask=mask, own_inputs=True, validation_split=1 / 3)

    def loss(flat, member, rows):
        errors = forward(flat, x[member, rows], SIZES) - y[member, rows]
        return (errors[mask[member, rows]] ** 2).mean()

    first, last = slice(4), slice(4, None)
    end = [start[i] - 0.1 * derivative(lambda w, i=i: loss(w, i, first), start[i]) for i in (0, 1)]
    close(model.get_weights(), end)
    close(history.loss[0], [loss(start[i], i, first) for i in (0, 1)])
    close(history.validation_loss[0], [loss(end[i], i, last) for i in (0, 1)])

    model.save(tmp_path / "model")
    loaded = Ensemble(joining(kind), 2, optimizer=SGD)
    loaded.load(tmp_path / "model")
    outputs = loaded.predict(observed(x), own_inputs=True)
    close(outputs, [forward(end[i], x[i], SIZES) for i in (0, 1)])
    assert model.vectorised and loaded.vectorised
    jacobian = derivative(lambda w: forward(w, x[1, 0], SIZES).ravel(), end[1])
    close(loaded.diff(observed(x[:, 0]), own_inputs=True, idx=1), jacobian)


@pytest.mark.parametrize("input_shape", [SHAPES, None])
def test_batches_single_samples_and_lists(input_shape):
    model = started(input_shape=input_shape)
    for x in (X, X[:1], X[0]):
        close(model.predict(observed(x)), forward(START, x, SIZES))
    close(model.predict([observed(x) for x in X]), forward(START, X, SIZES))
    x = torch.tensor(X[0], requires_grad=True)
    model.predict(observed(X[0]) | {"goal": x[2:]}).sum().backward()
    close(x.grad[2].item(), START[2] + START[5])


def test_shuffled_batches_keep_the_rows_of_all_inputs_together():
    model, flat = started(batch_size=3), started(batch_size=3)
    fit = {"n_epochs": 2, "validation_split": 0.25}
    history = model.fit({"b": X[:, 1:2], "a": X[:, :1]}, X[:, 2:], Y, **fit)
    close(history.validation_loss, flat.fit(X, Y, **fit).validation_loss)
    close(copy.deepcopy(model).predict({"a": X[:, :1], "b": X[:, 1:2]}, X[:, 2:]), flat.predict(X))


def test_a_gymnasium_space_gives_shapes_and_dtypes():
    from flax import linen

    class Lookup(linen.Module):
        @linen.compact
        def __call__(self, observation):
            cell, position = observation["pair"]
            return linen.Embed(4, 2)(cell) + position

    space = spaces.Dict(pair=spaces.Tuple([spaces.Discrete(4), spaces.Box(-1, 1, (2,))]), seed=0)
    model, sample = Approximator(Lookup, input_shape=space), space.sample()
    model.set_weights(START)
    cell, position = sample["pair"]
    assert_allclose(model.predict(sample), START.reshape(4, 2)[cell] + position, atol=1e-6)
    with pytest.raises(ValueError, match=r"input 0\['pair'\]\[1\] has samples shaped \(3,\)"):
        model.predict({"pair": (cell, X[0])})


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        ({"a": X[:, 0], "b": X}, (8,)),
        ({"a": X[0], "b": X}, ()),
        ({"a": X[0], "b": X[0]}, ()),
        ({"a": np.arange(8), "b": 1}, ()),
    ],
)
def test_what_is_one_sample_before_any_shape_is_known(x, expected):
    class Counting(torch.nn.Linear):
        def forward(self, observation):
            return self.bias.expand(len(observation["a"]))

    assert Approximator(lambda: Counting(1, 1)).predict(x).shape == expected


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ({"arm": observed(X)["arm"]}, r"missing input 0\['goal'\]$"),
        (observed(X) | {"time": X}, r"unexpected input 0\['time'\]$"),
        (
            observed(X) | {"arm": {"angle": X[:, :1], "sped": X[:, :1]}},
            r"missing input 0\['arm'\]\['speed'\]; unexpected input 0\['arm'\]\['sped'\]",
        ),
        (X, r"missing input 0\['arm'\]\['angle'\].*unexpected input 0$"),
        (observed(X) | {"goal": X[:5, :1]}, r"input 0\['goal'\] has 5"),
        (observed(X) | {"goal": X[:, 0]}, r"input 0\['goal'\] has samples shaped \(\)"),
        (observed(X) | {"goal": "left"}, r"input 0\['goal'\] must be an array of real numbers"),
        (observed(X) | {"arm": {}}, r"input 0\['arm'\] is empty"),
        (observed(X) | {1: X}, "keys must be strings"),
        ([observed(X[0]), {"goal": X[1]}], r"item 1 .* missing input 0\['arm'\]"),
    ],
)
@pytest.mark.parametrize("input_shape", [SHAPES, None])
def test_other_keys_and_bad_arrays_are_named(x, message, input_shape):
    model = started(input_shape=input_shape)
    if input_shape is None:
        model.fit(observed(X), Y)
    before = model.get_weights()
    for call in (lambda x: model.fit(x, Y), model.predict, model.diff):
        with pytest.raises((ValueError, TypeError), match=message):
            call(x)
    assert_array_equal(model.get_weights(), before)


def test_a_refused_first_fit_does_not_decide_the_keys():
    class Lazy(torch.nn.LazyLinear):
        cls_to_become = None

        def __call__(self, observation):
            return super().__call__(observation["goal"])

    model = Approximator(lambda: Lazy(2))
    with pytest.raises(ValueError, match="never broadcast"):
        model.fit({"goal": X, "time": X}, Y[:, 0])
    model.fit({"goal": X}, Y)


@pytest.mark.filterwarnings("ignore:.*unbuilt state")
def test_a_missing_key_leaves_no_half_built_keras_model():
    import keras

    class TwoLayers(keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.second = keras.layers.Dense(2), keras.layers.Dense(2)

        def call(self, observation):
            return self.first(observation["arm"]) + self.second(observation["goal"])

    model = Approximator(TwoLayers)
    with pytest.raises(KeyError, match="goal"):
        model.predict({"arm": X})
    model.predict({"arm": X, "goal": X})
    assert model.weights_size == 16


def test_a_key_that_the_network_misses_in_the_first_fit_is_named():
    class Reading(torch.nn.Linear):
        def forward(self, observation):
            return super().forward(observation["goal"])

    with pytest.raises(ValueError, match=r"in input 0\['aim'\]: it needs the key 'goal'"):
        Approximator(lambda: Reading(*SIZES)).fit({"aim": X}, Y)


def test_a_saved_file_knows_its_keys():
    path = support.ROOT / "tests/data/approximator-1-dicts.safetensors"
    model = Approximator(joining("torch"), optimizer=SGD)
    model.load(path)
    close(model.predict(observed(X[0])), forward(START, X[0], SIZES))
    with pytest.raises(ValueError, match=r"missing input 0\['goal'\]"):
        model.predict({"arm": observed(X)["arm"]})
    other = Approximator(joining("torch"), optimizer=SGD, input_shape={"goal": (3,)})
    before = other.get_weights()
    with pytest.raises(CheckpointError, match=r"unexpected input 0\['arm'\]\['angle'\]"):
        other.load(path)
    assert_array_equal(other.get_weights(), before)
