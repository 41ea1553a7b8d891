"""How a fit ends: its last window, its average, and a run that only skips."""

import numpy as np
import pytest

from optiframe import Approximator, Ensemble, NonFiniteError, OptiframeWarning, from_native, watch
from support import networks

X, Y = networks.data(12)
SGD = {"name": "sgd", "lr": 0.1}
EMA = SGD | {"moving_average": {"decay": 0.5, "overwrite_on_finalize": True}}


def descended(weights):
    """One step of `SGD` on all rows."""

    def loss(weights):
        return ((networks.forward(weights, X) - Y) ** 2).mean()

    return weights - 0.1 * networks.derivative(loss, weights)


def made(kind, spec, members=None, **options):
    options |= {"optimizer": spec, "input_shape": (3,), "seed": 0}
    make = networks.mlp(kind)
    return Ensemble(make, members, **options) if members else Approximator(make, **options)


def test_the_last_window_is_the_mean_of_its_gradients(kind):
    model = made(kind, SGD | {"accumulate": 4}, batch_size=4)
    start = model.get_weights()
    for _ in range(2):
        model.fit(X, Y)
    np.testing.assert_allclose(model.get_weights(), descended(descended(start)), atol=1e-12)
    assert model.optimizer.metrics["step"] == 2


def test_only_the_members_that_ran_end_their_window_and_take_their_average(kind):
    model = made(kind, EMA | {"accumulate": 4}, 3, batch_size=4)
    start = model.get_weights()
    model.optimizer.step([np.ones(x.shape) for x in model.parameters()], active=[0, 1, 0])
    model.fit(X, Y, idx=[0, 2])
    expected = [(x + descended(x)) / 2 for x in start]
    np.testing.assert_allclose(
        model.get_weights(), [expected[0], start[1], expected[2]], atol=1e-12
    )
    assert model.optimizer.metrics["step"].tolist() == [1, 0, 1]


@pytest.mark.parametrize("restore_best", [False, True])
def test_a_fit_that_stops_early_applies_its_window_or_restores_the_best(restore_best):
    model = made("torch", SGD | {"accumulate": 4})
    start = model.get_weights()
    assert model.fit(X, Y, patience=1, epsilon=1e-9, restore_best=restore_best).n_epochs == 2
    expected = start if restore_best else descended(start)
    np.testing.assert_allclose(model.get_weights(), expected, atol=1e-12)


def test_the_last_window_keeps_to_a_solvers_max_norm():
    model = made("torch", SGD | {"accumulate": 4, "multi_step": {"steps": 1, "max_norm": 1e-3}})
    start = model.get_weights()
    model.fit(X, Y)
    assert np.linalg.norm(model.get_weights() - start) == pytest.approx(1e-3)


def test_use_ema_ends_on_the_average(kind):
    import keras

    stock = keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5)
    model = made(kind, from_native(stock))
    first = descended(model.get_weights())  # Keras's average starts from the first update's result.
    model.fit(X, Y, n_epochs=2)
    np.testing.assert_allclose(model.get_weights(), (first + descended(first)) / 2, atol=1e-7)


def test_restore_best_ends_on_the_average_after_the_best_epoch():
    model = made("torch", EMA)
    start = model.get_weights()
    inputs, targets = np.concatenate([X, X]), np.concatenate([Y, -100 * Y])
    history = model.fit(inputs, targets, n_epochs=3, validation_split=0.5, restore_best=True)
    assert history.validation_loss.argmin() == 0
    np.testing.assert_allclose(model.get_weights(), (start + descended(start)) / 2, atol=1e-12)


@pytest.mark.filterwarnings("ignore:skipped an update")
def test_a_fit_that_only_skips_raises_soon(kind):
    model = made(kind, SGD | {"max_skips": 5}, loss=lambda y, target: (y - target) * np.nan)
    with pytest.raises(NonFiniteError, match="max_skips: 5"):
        model.fit(X, Y, n_epochs=50)
    assert model.optimizer.metrics["skipped"] == 5


@pytest.mark.filterwarnings("ignore:skipped an update")
def test_one_bad_member_does_not_stop_the_others(kind):
    model = made(kind, SGD | {"max_skips": 3}, 2)
    with pytest.warns(OptiframeWarning, match=r"members \[1\] skipped"):
        model.fit(X, np.stack([Y, np.full_like(Y, 1e300)]), n_epochs=5)
    assert model.optimizer.metrics["step"].tolist() == [5, 0]


LINE = {"schedule": "linear", "peak": 0.1, "steps": "auto"}


def test_each_fit_goes_through_a_schedule_with_steps_auto(kind):
    model = made(kind, SGD | {"lr": LINE, "accumulate": 2}, 2, batch_size=4)
    written = made(kind, SGD | {"lr": LINE | {"steps": 5}, "accumulate": 2}, 2, batch_size=4)
    for each in (model, written):
        each.fit(X, Y, n_epochs=3)  # Nine batches make four whole windows and a last one.
    np.testing.assert_allclose(model.get_weights(), written.get_weights(), atol=1e-12)
    with watch(model.optimizer) as rows:
        model.fit(X, Y, n_epochs=1, idx=1)
    assert rows[0].lr[1] == pytest.approx(0.05)
    assert model.optimizer.metrics["lr"] == pytest.approx([0.02, 0.05])


def test_steps_auto_needs_a_number_of_epochs():
    model = made("torch", SGD | {"lr": LINE | {"unit": "epochs"}})
    model.fit(X, Y, n_epochs=4)
    assert model.optimizer.metrics["lr"] == pytest.approx(0.025)
    with pytest.raises(ValueError, match="a fit without n_epochs does not know how many epochs"):
        model.fit(X, Y, patience=2)
    with pytest.raises(ValueError, match="1 updates would end inside the warm-up"):
        made("torch", SGD | {"lr": LINE | {"warmup_ratio": 0.05}}).fit(X, Y)
