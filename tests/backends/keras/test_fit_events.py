"""What happens around a Keras optimizer: new weights, endless skips, threads and interrupts."""

import signal
import threading

import keras
import numpy as np
import pytest

from optiframe import OptiframeWarning
from support.keras_runs import (
    ON_TENSORFLOW,
    Run,
    each_generation,
    library,
    loss_scaled,
    output_as_loss,
)

pytestmark = [pytest.mark.long, each_generation]

SLOW = {"name": "sgd", "lr": 0.125, "lookahead": {"period": 2}}
ON_TORCH = keras.backend.backend() == "torch"
EMA = {"dialect": "keras", "name": "SGD", "learning_rate": 0.25, "use_ema": True}
EMA |= {"ema_momentum": 0.5}
AVERAGED = {"name": "sgd", "lr": 0.25, "moving_average": {"decay": 0.5}}


@pytest.mark.parametrize("train", [Run.apply, Run.fit])
def test_replaced_weights_are_not_pulled_back(legacy, train, tmp_path):
    run, other = Run(SLOW, legacy), Run("sgd", legacy)
    path = str(tmp_path / ("only.h5" if legacy else "only.weights.h5"))
    assert train(run, 3) == 0.75
    run.model.set_weights([np.full((1, 1), 10.0)])
    assert train(run, 1) == 10 - 0.125 / 2
    other.model.optimizer = None
    other.model.save_weights(path)
    run.model.load_weights(path)
    assert train(run, 2) == 1 - 0.25 / 2


def test_the_run_goes_on_from_the_best_epoch_that_early_stopping_restored(legacy):
    run, callbacks = Run(SLOW, legacy), library(legacy).callbacks
    stopping = callbacks.EarlyStopping("loss", mode="max", patience=2, restore_best_weights=True)
    assert run.fit(8, epochs=5, callbacks=[stopping]) == 0.5
    assert run.fit(8) == 0


def test_a_constraint_that_is_set_late_holds_for_the_slow_weights_too(legacy):
    if legacy:
        pytest.skip("a tf.Variable gets its constraint when it is made")
    run = Run(SLOW | {"lr": 4}, legacy).build()
    run.variable.constraint = keras.constraints.NonNeg()
    assert run.apply(2) == 0.5


def test_fit_ends_on_the_average_under_use_ema(legacy):
    assert Run(EMA, legacy).fit(2) == (0.75 + 0.5) / 2


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_fit_ends_on_the_average_after_a_load_too(legacy, suffix, tmp_path):
    if suffix == "h5" and not legacy:
        pytest.skip("Keras 3 restores no optimizer from such a file")
    run, path = Run(EMA, legacy), str(tmp_path / f"run.{suffix}")
    run.apply(2)
    run.model.save(path)
    run.model = library(legacy).models.load_model(path, {"output_as_loss": output_as_loss})
    assert run.fit(1) == (0.625 + 0.25) / 2


@pytest.mark.skipif(not ON_TENSORFLOW, reason="only TensorFlow has that format")
def test_a_saved_model_opens_under_use_ema(legacy, tmp_path):
    if not legacy:
        pytest.skip("Keras 3 exports no optimizer")
    run = Run(EMA, legacy)
    run.fit(2)
    run.model.save(tmp_path)
    assert library(legacy).models.load_model(tmp_path, compile=False).get_weights() == [0.625]


def test_a_loss_scale_ends_on_the_average_or_is_refused(legacy):
    run = Run(EMA, legacy, loss_scaled)
    if legacy:
        with pytest.raises(Exception, match="would not end on the average"):  # Keras wraps it.
            run.fit(2)
    else:
        assert run.fit(2) == (0.75 + 0.5) / 2


@pytest.mark.filterwarnings("ignore:skipped an update")
@pytest.mark.parametrize("wrap", [None, loss_scaled])
def test_endless_skips_stop_fit(legacy, wrap):
    if wrap and not legacy:
        pytest.skip("Keras 3's loss scale keeps such gradients from us")
    run = Run({"name": "sgd", "max_skips": 3}, legacy, wrap, jit_compile=False)
    with pytest.raises(Exception, match="skipped the last 3 updates"):  # The framework wraps it.
        run.fit(8, np.nan)
    assert run.weight == 1


@pytest.mark.skipif(ON_TORCH, reason="torch has no XLA")
def test_under_xla_the_end_of_fit_tells_of_skips(legacy):
    run = Run({"name": "sgd", "max_skips": 3}, legacy, jit_compile=True)
    with pytest.warns(OptiframeWarning, match="fit skipped its last 2 updates"):
        run.fit(2, np.nan)
    with pytest.warns(OptiframeWarning, match="skipped the last [34] updates"):
        run.fit(2, np.nan)
    assert run.weight == 1


def test_the_end_of_fit_tells_of_a_loss_scale_that_dropped_every_gradient(legacy):
    if legacy:
        pytest.skip("Keras 2's loss scale shows us the gradients")
    with pytest.warns(OptiframeWarning, match="fit made no update"):
        Run("sgd", legacy, loss_scaled).fit(2, np.nan)


@pytest.mark.parametrize("jit_compile", [False, True] if ON_TENSORFLOW else ["auto"])
def test_a_warm_up_that_nobody_advances_is_heard_of(legacy, jit_compile):
    rate = {"schedule": "constant", "peak": 0.1, "warmup_steps": 2, "unit": "epochs"}
    run, heard = Run({"name": "sgd", "lr": rate}, legacy, jit_compile=jit_compile), []
    with pytest.warns(OptiframeWarning, match="the rate is still 0") as said:
        note = library(legacy).callbacks.LambdaCallback(
            on_epoch_end=lambda *_: heard.extend(str(x.message) for x in said)
        )
        run.fit(4, callbacks=[note])
    assert any("still 0" in message for message in heard) == (jit_compile is not True)


@pytest.mark.parametrize("jit_compile", [False, True] if ON_TENSORFLOW else ["auto"])
def test_a_compiled_step_inside_averaged_is_refused_and_changes_nothing(legacy, jit_compile):
    run, batch = Run(AVERAGED, legacy, jit_compile=jit_compile), np.ones((1, 1), "float32")
    run.model.train_on_batch(batch, batch)
    before = run.state()
    with pytest.raises(Exception, match="step cannot be used inside"), run.optimizer.averaged():
        run.model.train_on_batch(batch, batch)
    np.testing.assert_equal(run.state(), before)
    run.model.train_on_batch(batch, batch)
    assert run.weight == 0.5


def test_an_eager_step_waits_for_another_threads_averaged(legacy):
    run = Run(AVERAGED, legacy)
    run.apply()
    stepper = threading.Thread(target=run.apply)
    with run.optimizer.averaged():
        stepper.start()
        stepper.join(0.2)
        assert run.weight == 0.875
    stepper.join()
    assert run.weight == 0.5


@pytest.mark.usefixtures("ctrl_c")
def test_an_interrupt_leaves_an_eager_step_whole(legacy):
    def rate():
        signal.raise_signal(signal.SIGINT)
        return 0.25

    run = Run("sgd", legacy)
    run.optimizer.learning_rate = rate
    with pytest.raises(KeyboardInterrupt):
        run.apply()
    assert (run.weight, run.optimizer.metrics["step"]) == (0.75, 1)


def test_variables_that_the_model_no_longer_has_are_refused(legacy):
    first, second = Run("sgd", legacy).build(), Run("sgd", legacy)
    second.model.compile(first.optimizer, "mse")
    with pytest.raises(ValueError, match="that this optimizer was built with"):
        second.fit()
    assert first.weight == 1
