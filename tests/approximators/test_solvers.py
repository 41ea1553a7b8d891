"""`fit` with the specs that need the loss."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from optiframe import Approximator
from support.networks import data, mlp, some_weights

X, Y = data()
SPECS = {
    "lbfgs": {"name": "lbfgs", "line_search_fn": "strong_wolfe", "max_iter": 3, "history_size": 4},
    "the rest": {"name": "adam", "lr": 0.3, "sam": True, "line_search": True, "subsample": 0.8},
}


def fitted(kind, spec):
    model = Approximator(mlp(kind), optimizer=spec, input_shape=(3,))
    model.set_weights(some_weights(model.weights_size))
    return model, model.fit(X, Y, weights=np.arange(1.0, 21), n_epochs=3).loss


@pytest.mark.parametrize("name", SPECS)
def test_each_framework_fits_as_torch_does(kind, name):
    (model, losses), (expected, _) = fitted(kind, SPECS[name]), fitted("torch", SPECS[name])
    assert losses[-1] < 0.8 * losses[0]
    assert_allclose(model.predict(X), expected.predict(X), atol=1e-8)


def test_buffers_move_once_for_a_batch(kind):
    def outputs(spec):
        model = Approximator(
            mlp(kind, batch_norm=True), optimizer={"name": "sgd", "lr": 0, **spec}, seed=0
        )
        model.fit(X, Y, n_epochs=1)
        return model.predict(X)

    assert_allclose(outputs({"sam": True, "multi_step": 2}), outputs({}), atol=1e-12)


def test_a_subsample_has_the_weighted_mean_of_its_rows():
    model = Approximator(mlp("torch"), optimizer={"name": "sgd", "lr": 0, "subsample": 0.25})
    inputs, targets = X[[0] * 20], Y[[0] * 20]
    loss = model.fit(inputs, targets, weights=np.arange(1.0, 21), n_epochs=1).loss
    assert_allclose(loss, np.mean((model.predict(inputs) - targets) ** 2))
