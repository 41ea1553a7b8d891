"""What code that was written for Keras's own optimizers relies on, on any of Keras's backends."""

import warnings

import keras
import numpy as np
import pytest

import optiframe
import optiframe_keras
from optiframe import to_keras
from support import to_numpy

EMA = {"learning_rate": 0.1, "use_ema": True, "ema_momentum": 0.9}


def both(name, **options):
    ours = to_keras({"dialect": "keras", "name": name, **options})
    return ours, getattr(keras.optimizers, name)(**options)


def step(optimizer, variables, value=1.0):
    optimizer.apply([keras.ops.full(x.shape, value, x.dtype) for x in variables], variables)


def one_weight(optimizer, **options):
    """With the loss w squared."""
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", **options)
    model = keras.Sequential([keras.Input((1,)), layer])
    model.compile(optimizer, "mse")
    return model


def fit(model, **options):
    data = np.ones((1, 1)), np.zeros((1, 1))
    history = model.fit(*data, epochs=2, verbose=0, validation_data=data, **options).history
    return model.get_weights()[0].item(), history["val_loss"]


def test_fit_ends_on_the_average_under_use_ema_only():
    assert fit(one_weight(both("SGD", **EMA)[0]))[0] == pytest.approx(0.784)
    own = {"name": "sgd", "lr": 0.1, "moving_average": {"decay": 0.9, "init": "first"}}
    assert fit(one_weight(to_keras(own)))[0] == pytest.approx(0.64)


@pytest.mark.parametrize("on_epoch", [False, True])
def test_swap_ema_weights_validates_on_the_average(on_epoch):
    callback = keras.callbacks.SwapEMAWeights(swap_on_epoch=on_epoch)
    weight, losses = fit(one_weight(both("SGD", **EMA)[0]), callbacks=[callback])
    assert [weight, *losses] == pytest.approx([0.784, 0.8**2, 0.784**2], rel=1e-5)


def test_swapping_leaves_alone_what_has_no_average():
    spec = {"name": "sgd", "lr": 1, "moving_average": {"decay": 0.5}}
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, bias_initializer="ones")])
    model.compile(to_keras(spec | {"groups": [{"match": "bias", "frozen": True}]}), "mse")
    model.optimizer.build(model.trainable_variables)
    callback, before = keras.callbacks.SwapEMAWeights(), model.get_weights()
    callback.set_model(model)
    callback.on_test_begin()
    np.testing.assert_equal(model.get_weights(), before)


def test_swapping_is_refused_where_it_would_round_the_average():
    model = one_weight(both("SGD", **EMA)[0], dtype="bfloat16")
    model.optimizer.build(model.trainable_variables)
    callback = keras.callbacks.SwapEMAWeights()
    callback.set_model(model)
    with pytest.raises(ValueError, match=r"with optimizer\.averaged"):
        callback.on_test_begin()


@pytest.mark.parametrize(
    "spec",
    [
        {"name": "sgd", "moving_average": {"decay": 0.5}},
        {"name": "sgd", "lookahead": {"period": 3}},
        {"name": "schedule_free_sgd"},
    ],
    ids=["average", "lookahead", "schedule_free"],
)
def test_a_constraint_holds_for_every_copy(spec):
    w = keras.Variable(np.zeros(2, "float32"))
    w.constraint = keras.constraints.NonNeg()
    optimizer = to_keras(spec | {"lr": 1})
    for _ in range(10):
        optimizer.apply([keras.ops.array([1.0, -1.0])], [w])
    slots = [x for name, x in optimizer.storage.slots[0].items() if name != "weight_sample"]
    copies = [to_numpy(x) for x in (w, *slots)]
    assert len(copies) > 1
    assert all(x[0] == 0 and x[1] > 1 for x in copies)


def test_a_constraint_acts_once_in_a_step():
    w, optimizer = (
        keras.Variable([8.0]),
        to_keras({"name": "sgd", "lr": 2, "moving_average": {"decay": 0.5}}),
    )
    w.constraint = keras.constraints.MinMaxNorm(0, 0, rate=0.5)  # It halves the weight.
    step(optimizer, [w])
    assert to_numpy(w) == pytest.approx([3])


@pytest.mark.parametrize("named", [True, False])
def test_exclusions_from_decay_are_those_of_keras_and_are_saved(named):
    def trained(optimizer, exclude=True):
        names = ("kernel", "bias", "gamma") if named else (None,) * 3
        variables = [keras.Variable([2.0], name=name) for name in names]
        if exclude:
            optimizer.exclude_from_weight_decay([variables[2]], ["^bi"])
        step(optimizer, variables, 0.0)
        return [to_numpy(x).item() for x in variables]

    ours, stock = both("AdamW", learning_rate=1.0, weight_decay=0.25)
    assert trained(ours) == trained(stock) == [1.5, 2 if named else 1.5, 2]
    assert trained(type(ours).from_config(ours.get_config()), False)[::2] == [1.5, 2]
    with pytest.raises(ValueError, match="before the optimizer is built"):
        ours.exclude_from_weight_decay(var_names=["kernel"])


@pytest.mark.parametrize("calls", [None, 2])
def test_a_variable_may_be_overwritten_with_its_gradient(calls):
    def trained(optimizer):
        variables, seen = [keras.Variable([5.0]), keras.Variable([5.0])], []
        variables[0].overwrite_with_gradient = True
        for value in (3.0, 2.0, 0.25, 0.5):
            step(optimizer, variables, value)
            seen.append([to_numpy(x).item() for x in variables])
        return seen

    options = {"learning_rate": 1.0, "global_clipnorm": 1.0, "gradient_accumulation_steps": calls}
    ours, stock = map(trained, both("SGD", **options))
    np.testing.assert_allclose(ours, stock, rtol=1e-6)


@pytest.mark.parametrize("as_variable", [False, True])
def test_a_rate_callable_is_asked_before_each_step(as_variable):
    rate, w = keras.Variable(0.5), keras.Variable([0.0])
    source = (lambda: rate) if as_variable else (lambda: to_numpy(rate).item())
    optimizer = both("SGD", learning_rate=source)[0]
    step(optimizer, [w])
    rate.assign(0.25)
    assert float(optimizer.learning_rate) == 0.25
    step(optimizer, [w])
    assert (to_numpy(w), optimizer.metrics["lr"]) == (-0.75, 0.25)
    with pytest.raises(optiframe.SpecError, match="only as the whole rate of a Keras optimizer"):
        optiframe.Optimizer(
            {"dialect": "keras", "name": "SGD", "learning_rate": source}, [np.ones(1)]
        )


def test_a_schedule_of_keras_may_be_written_and_is_saved():
    schedule = keras.optimizers.schedules.ExponentialDecay(0.25, 1, 0.5)
    optimizer = to_keras({"name": "sgd", "lr": 1})
    optimizer.learning_rate = schedule
    loaded = optiframe_keras.Optimizer.from_config(optimizer.get_config())
    assert fit(one_weight(loaded))[0] == pytest.approx((1 - 0.5) * (1 - 0.25))
    loaded.learning_rate = 0.1
    assert float(loaded.learning_rate) == pytest.approx(0.1)
    with pytest.raises(optiframe.SpecError, match="with accumulate"):
        to_keras({"name": "sgd", "accumulate": 2}).learning_rate = schedule


def test_a_schedule_of_ones_own_runs_in_fit():
    class Falling(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.1 / (1 + keras.ops.cast(step, "float32"))

    assert fit(one_weight(both("SGD", learning_rate=Falling())[0]))[0] == pytest.approx(0.8 * 0.9)


def test_a_missing_gradient_is_warned_of_as_keras_does():
    variables = [keras.Variable([1.0], name=name) for name in ("used", "unused")]
    with pytest.warns(UserWarning, match=r"Gradients do not exist for variables \['unused'\]"):
        to_keras("sgd").apply([keras.ops.ones(1), None], variables)
    with warnings.catch_warnings(action="error"):
        optiframe.Optimizer("sgd", variables).step([np.ones(1, "float32"), None])
