"""`SpecCallback`, `unwrap` and `watch` around Keras's own training loop."""

import numpy as np
import pytest

import optiframe
from optiframe import SpecError
from optiframe_keras import SpecCallback
from support import make, run, to_numpy
from support.keras_runs import Run, each_generation, library, loss_scaled

LINE = {"schedule": "linear", "peak": 0.1, "steps": "auto"}
RISING = {"schedule": "linear", "start": 0.25, "end": 1.0, "steps": "auto", "unit": "epochs"}
SPEC = {"name": "sgd", "lr": LINE, "clip_norm": RISING, "moving_average": {"decay": 0.5}}
X = np.ones((2, 1), "float32")


def by_hand(epochs=3):
    """After each epoch of two updates: the weight, its average and the metrics."""
    spec = SPEC | {"lr": LINE | {"steps": 2 * epochs}, "clip_norm": RISING | {"steps": epochs}}
    optimizer, ends = make("numpy", spec, {"w": 1}), []
    for _ in range(epochs):
        weight = run(optimizer, [{"w": 1}] * 2)["w"]
        ends.append({"weight": weight, "average": optimizer.average["w"]} | optimizer.metrics)
        optimizer.advance(epochs=1)
    return {key: pytest.approx([float(x[key]) for x in ends], rel=1e-6) for key in ends[0]}


def fit(model, *callbacks, **options):
    options = {"epochs": 3, "batch_size": 1, "verbose": 0, "validation_data": (X, X)} | options
    return model.fit(X, X, callbacks=[*callbacks, SpecCallback()], **options).history


def weight(model):
    return to_numpy(model.weights[0]).item()


@pytest.mark.filterwarnings("error::optiframe.OptiframeWarning")
@each_generation
def test_the_run_its_logs_and_its_files_are_those_of_a_loop_by_hand(legacy, tmp_path):
    model, callbacks, expected = Run(SPEC, legacy).model, library(legacy).callbacks, by_hand()
    files = {name: str(tmp_path / f"{name}.weights.h5") for name in ("best", "last")}
    history = fit(
        model,
        callbacks.ModelCheckpoint(files["best"], save_weights_only=True, save_best_only=True),
        callbacks.ModelCheckpoint(files["last"], save_weights_only=True),
    )
    for name, key in {"val_loss": "average", "learning_rate": "lr", "skipped": "skipped"}.items():
        assert history[name] == expected[key]
    assert history["grad_norm"] == [1] * 3
    ends = {"best": expected["average"].expected[-1], "last": expected["weight"].expected[-1]}
    assert weight(model) == pytest.approx(ends["last"])
    assert model.predict(X, verbose=0, callbacks=[SpecCallback()])[0] == pytest.approx(ends["best"])
    for name, file in files.items():
        model.load_weights(file)
        assert weight(model) == pytest.approx(ends[name])

    # A second fit is a run of its own, here of another length.
    assert fit(model, epochs=1)["learning_rate"] == pytest.approx([0.05])


@each_generation
def test_early_stopping_restores_the_best_average(legacy):
    ours, callbacks = Run(SPEC, legacy), library(legacy).callbacks
    fit(ours.model, callbacks.EarlyStopping(mode="max", patience=1, restore_best_weights=True))
    best = pytest.approx(by_hand()["average"].expected[0])
    assert weight(ours.model) == best
    assert ours.model.evaluate(X, X, verbose=0, callbacks=[SpecCallback()]) == best


def test_tensorboard_gets_the_applied_rate_under_a_loss_scale(tmp_path):
    from tensorflow.python.summary.summary_iterator import summary_iterator

    ours = Run(SPEC, False, loss_scaled)
    assert optiframe.unwrap(ours.model.optimizer) is ours.optimizer
    fit(ours.model, library(False).callbacks.TensorBoard(tmp_path, write_graph=False))
    events = (x for file in (tmp_path / "train").iterdir() for x in summary_iterator(str(file)))
    values = (x for event in events for x in event.summary.value if x.tag == "epoch_learning_rate")
    assert [np.frombuffer(x.tensor.tensor_content, "f4")[0] for x in values] == by_hand()["lr"]
    assert float(to_numpy(ours.optimizer.learning_rate)) == pytest.approx(0.1)


def test_an_interrupted_fit_has_its_training_weights_and_resumes_from_its_backup(tmp_path):
    callbacks, expected = library(False).callbacks, by_hand()["weight"].expected

    class Interrupting(callbacks.Callback):
        def on_test_batch_begin(self, batch, logs=None):
            if model.optimizer.metrics["step"] == 4:
                raise KeyboardInterrupt

    model = Run(SPEC, False).model
    with pytest.raises(KeyboardInterrupt):
        fit(model, callbacks.BackupAndRestore(tmp_path), Interrupting())
    assert weight(model) == pytest.approx(expected[1])
    fit(model := Run(SPEC, False).model, callbacks.BackupAndRestore(tmp_path))
    assert weight(model) == pytest.approx(expected[2])


def test_a_second_schedule_and_a_length_that_nobody_knows_are_errors():
    callbacks, model = library(False).callbacks, Run(SPEC, False).model
    for other in (callbacks.LearningRateScheduler(lambda _: 0.1), callbacks.ReduceLROnPlateau()):
        with pytest.raises(SpecError, match="but the spec has"):
            fit(model, other)
    with pytest.raises(SpecError, match="fit does not know how many updates"):
        model.fit(((X, X) for _ in range(2)), verbose=0, callbacks=[SpecCallback()])
    assert weight(model) == 1


@each_generation
def test_watch_sees_the_gradient_of_a_compiled_step(legacy):
    model = Run({"name": "sgd", "lr": 0.25}, legacy, loss_scaled).model
    for count, before in ((1, 1), (2, 0.5)):
        with optiframe.watch(model.optimizer) as rows:
            model.train_on_batch(2 * X, X)
        assert rows[0][1:] == pytest.approx((0.25, 0, count, 2, before, 0.5))
        model.test_on_batch(X, X)
    model.train_on_batch(2 * X, X)
    with optiframe.watch(model.optimizer) as rows:
        model.train_on_batch(X, X)
    assert rows[0][1:] == pytest.approx((0.25, 0, 4, 1, 0.5, 0.25))


def test_unwrap_says_what_it_found():
    stock = loss_scaled(library(False).optimizers.SGD(), False)
    with pytest.raises(TypeError, match="LossScaleOptimizer, which holds a SGD"):
        optiframe.unwrap(stock)


def test_a_new_optimizer_and_a_larger_batch_go_on_from_the_fits_share():
    model = Run({"name": "sgd", "lr": LINE}, False).model
    assert fit(model, initial_epoch=2, epochs=3)["learning_rate"] == pytest.approx([0.1 / 6])
    later = fit(model, initial_epoch=3, epochs=5, batch_size=2)
    assert later["learning_rate"] == pytest.approx([0.04, 0.02])


def test_evaluate_takes_the_weights_that_were_set_or_loaded_after_the_fit(tmp_path):
    model, file = (
        Run({"name": "schedule_free_sgd", "lr": 0.1}, False).model,
        tmp_path / "best.keras",
    )
    best = fit(model, library(False).callbacks.ModelCheckpoint(file, save_best_only=True))[
        "val_loss"
    ][-1]
    model.set_weights([np.full((1, 1), 7)])
    assert model.evaluate(X, X, verbose=0, callbacks=[SpecCallback()]) == 7
    model.load_weights(file)
    assert model.evaluate(X, X, verbose=0, callbacks=[SpecCallback()]) == pytest.approx(best)
