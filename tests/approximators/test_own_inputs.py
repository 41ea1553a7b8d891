"""Members with their own inputs, and the errors for inputs of another rank."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

from optiframe import Approximator, Ensemble, OptiframeWarning
from optiframe.approximators import MushroomApproximator
from support.networks import derivative, forward, mlp, some_weights

MAKE, SEEDS = mlp("torch"), [4, 5, 6]
X, Y = some_weights(3, 8, 3, seed=2), some_weights(3, 8, 2, seed=3)
START = some_weights(3, 32)
EACH = np.stack([forward(w, x) for w, x in zip(START, X, strict=True)])


def close(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    assert_allclose(actual, expected, rtol=0, atol=1e-10)


def ensemble(**options):
    model = Ensemble(MAKE, 3, seed=SEEDS, **{"input_shape": (3,)} | options)
    model.set_weights(START)
    return model


@pytest.mark.parametrize("input_shape", [(3,), None])
def test_predictions(input_shape):
    model = ensemble(input_shape=input_shape)
    close(model(X, own_inputs=True), EACH)
    close(model.predict(X[:, 0], own_inputs=True), EACH[:, 0])
    close(model.predict(X[:, :1], own_inputs=True), EACH[:, :1])
    close(model.predict(X, own_inputs=True, prediction="std"), EACH.std(0))
    close(model.predict(X, own_inputs=True, idx=-1), EACH[2])
    close(model.predict(X, own_inputs=True, idx=[0, 1, 2]), EACH)
    for x in (X, X[[2, 0]]):
        close(model.predict(x, own_inputs=True, idx=[2, 0]), EACH[[2, 0]])
    close(model.predict(X[0, 0]), np.stack([forward(w, X[0, 0]) for w in START]))


def test_jacobians_and_gradients():
    model = ensemble()
    each = np.stack([derivative(lambda w, i=i: forward(w, X[i]), START[i]) for i in range(3)])
    close(model.diff(X, own_inputs=True), each)
    close(model.diff(X[:, 0], own_inputs=True, idx=1), each[1, 0])
    close(model.diff(X[[2, 0]], own_inputs=True, idx=[2, 0]), each[[2, 0]])
    x = torch.tensor(X[:, 0], requires_grad=True)
    model.predict(x, own_inputs=True).sum().backward()
    slopes = [derivative(lambda x, i=i: forward(START[i], x).sum(), X[i, 0]) for i in range(3)]
    close(x.grad.numpy(), slopes)


@pytest.mark.parametrize(
    ("idx", "entries"),
    [(None, [0, 1, 2]), (1, [0, 1, 2]), ([2, 0], [0, 1, 2]), ([2, 0], [2, 0]), ([1], [1])],
)
@pytest.mark.parametrize("bootstrap", [False, True])
def test_a_member_trains_as_if_all_shared_its_data(idx, entries, bootstrap):
    options = {"batch_size": 4, "bootstrap": bootstrap}
    weights, fit = np.abs(some_weights(3, 8)), {"n_epochs": 2, "validation_split": 0.25}
    model, shared = ensemble(**options), ensemble(**options)
    history = model.fit(
        X[entries], Y[entries], weights=weights[entries], idx=idx, own_inputs=True, **fit
    )
    for member in range(3) if idx is None else np.ravel(idx):
        alone = shared.fit(X[member], Y[member], weights=weights[member], idx=member, **fit)
        close(history.loss[:, member], alone.loss[:, member])
        close(history.validation_loss[:, member], alone.validation_loss[:, member])
    close(model.get_weights(), shared.get_weights())


def test_as_many_rows_as_members_and_class_labels():
    model, labels = ensemble(loss="cross_entropy"), np.triu(np.ones((3, 3), int))
    logits = EACH[:, :3]
    picked = np.take_along_axis(logits, labels[..., None], -1)[..., 0]
    expected = (np.log(np.exp(logits).sum(-1)) - picked).mean(1)
    close(model.fit(X[:, :3], labels, own_inputs=True).loss[0], expected)


def test_members_that_run_in_a_loop():
    class Memory(nn.GRU):
        def forward(self, x):
            return super().forward(x)[0]

    model = Ensemble(lambda: Memory(3, 2, batch_first=True).double(), 3)
    x = X.reshape(3, 2, 4, 3)
    with pytest.warns(OptiframeWarning, match="run in a loop"):
        outputs = model.predict(x, own_inputs=True)
    close(outputs, [model.predict(x[i], idx=i) for i in range(3)])


def spoiled(array):
    array = array.copy()
    array[2, 5, 1] = np.nan
    return array


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ((X[:2], Y[:2]), {}, r"axis of 3 entries, but input 0 has the shape \(2, 8, 3\)"),
        ((X, Y[0]), {}, r"3 entries, but target 0 has the shape \(8, 2\)"),
        ((X, Y), {"weights": np.ones(8)}, "3 entries, but weights has"),
        ((X, Y), {"weights": np.ones(3)}, "weights has only one axis"),
        ((X, Y[:, :5]), {}, "input 0 has 8, target 0 has 5"),
        ((X[:1], Y[:1]), {"idx": [0, 1]}, "3 entries, or 2 for the members in idx"),
        ((X[:2], Y), {"idx": [0, 1]}, "2 entries, but target 0"),
        ((X[:2], Y[:2]), {"idx": [1, 1]}, "list it once"),
        ((X, Y), {"idx": [2, 1, 0]}, "order of the members"),
        ((X, Y), {"per_member": False}, "its own targets too"),
        ((X[:, None], Y[:, None]), {}, r"shape it as \(members, rows, \*sample\)"),
        ((spoiled(X), Y), {}, r"input 0 holds nan at \[2, 5, 1\]"),
    ],
)
def test_bad_data_change_nothing(arrays, options, message):
    model = ensemble(reinitialize=True)
    with pytest.raises(ValueError, match=message):
        model.fit(*arrays, own_inputs=True, **options)
    assert_array_equal(model.get_weights(), START)


@pytest.mark.parametrize("known_by", ["input_shape", "fit", "load", "nothing"])
def test_the_members_axis_is_never_taken_for_rows(known_by, tmp_path):
    model = ensemble(input_shape=(3,) if known_by == "input_shape" else None)
    if known_by == "fit":
        model.fit(X, Y, own_inputs=True)
    if known_by == "load":
        ensemble().save(tmp_path / "model")
        model.load(tmp_path / "model")
    for call in (lambda x: model.fit(x, Y), model.predict, model.diff):
        with pytest.raises(ValueError, match="pass own_inputs=True"):
            call(X)
    for call in (model.predict, model.diff):
        with pytest.raises(ValueError, match="axis of 3 entries"):
            call(X[0], own_inputs=True)


def test_as_many_sequences_as_members():
    shared = np.stack([forward(w, X) for w in START])
    close(ensemble(input_shape=(None, 3)).predict(X), shared)
    model = ensemble(input_shape=None)
    close(model.predict(X, own_inputs=False), shared)
    close(model.fit(X, Y, own_inputs=False).loss[0], ((shared - Y) ** 2).mean((1, 2, 3)))
    assert model.predict(X).shape == shared.shape

    flattening = Ensemble(lambda: nn.Sequential(nn.Flatten(), nn.Linear(24, 2)), 3)
    assert flattening.predict(X).shape == (3, 3, 2)


def test_a_single_network_refuses_other_ranks_and_own_inputs():
    model = Approximator(MAKE)
    model.fit(X, Y)
    for call in (lambda: model.fit(X[0], Y[0]), lambda: model.predict(X[None])):
        with pytest.raises(ValueError, match=r"made for samples like \(8, 3\). Shape it"):
            call()
    for call in (model.fit, model.diff):
        with pytest.raises(ValueError, match="own_inputs is for an Ensemble"):
            call(X, Y, own_inputs=True)


def test_mushrooms_networks_take_any_rank_as_they_do_there():
    model = MushroomApproximator((3,), (2,), lambda *_, **__: MAKE(), {"name": "adam"}, "mse")
    model.fit(X[0], Y[0])
    close(model.predict(X), forward(model.get_weights(), X))
