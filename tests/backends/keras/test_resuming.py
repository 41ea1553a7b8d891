"""Keras's and TensorFlow's ways to load an optimizer, under the saved spec or another."""

import signal
import warnings

import numpy as np
import pytest

from optiframe import CheckpointError, OptiframeWarning
from optiframe_keras.state import loading
from support.keras_runs import ON_TENSORFLOW, Run, each_generation, loss_scaled

pytestmark = [each_generation, pytest.mark.filterwarnings("error::optiframe.OptiframeWarning")]


def line(peak, steps):
    return {"schedule": "linear", "peak": peak, "steps": steps}


OLD = {"name": "adamw", "lr": line(1e-2, 10), "weight_decay": 0.1, "clip_norm": 1.0}
NEW = OLD | {"lr": line(1e-4, 1000), "betas": [0.5, 0.9], "weight_decay": 0.2}
SLOW = {"name": "sgd", "lr": 0.25, "lookahead": {"period": 2}}
WAYS = ["weights.h5", "set_weights", *(["checkpoint"] if ON_TENSORFLOW else [])]
each_way = pytest.mark.parametrize("way", WAYS)


def move(source, target, way, folder):
    """The weights and the optimizer's state. A checkpoint gives its status."""
    if way == "checkpoint":
        import tensorflow as tf

        saved, loaded = (
            tf.train.Checkpoint(weight=x.variable, optimizer=x.optimizer) for x in (source, target)
        )
        return loaded.read(saved.write(str(folder / "saved")))
    if way == "set_weights":
        target.optimizer.set_weights(source.state())
        target.model.set_weights(source.model.get_weights())
    else:
        source.model.save_weights(str(folder / "saved.weights.h5"))
        target.model.load_weights(str(folder / "saved.weights.h5"))
    return None


@each_way
@pytest.mark.parametrize("is_built", [False, True])
def test_the_new_spec_wins_where_it_differs(legacy, way, is_built, tmp_path):
    source, target, again = Run(OLD, legacy).build(), Run(NEW, legacy), Run(NEW, legacy).build()
    source.optimizer.iterations.assign(5)
    source.optimizer.hyperparams.update({"lr": 0.03, "betas[0]": 0.7, "clip_norm": 3.0})
    if is_built:
        target.build()
    with pytest.warns(OptiframeWarning, match=r"another spec: lr was 0.01.*betas\[0\]") as said:
        status = move(source, target, way, tmp_path)
        target.build()
    assert [x.category for x in said].count(OptiframeWarning) == 1
    if status:
        status.assert_consumed()
    move(target, again, way, tmp_path)  # What it saves now is of the new spec alone.
    for settings in (target.optimizer.hyperparams, again.optimizer.hyperparams):
        found = [settings[key] for key in ("lr", "betas[0]", "weight_decay", "clip_norm")]
        assert found == pytest.approx([1e-4, 0.5, 0.2, 3.0])
    assert int(target.optimizer.iterations.numpy()) == 5


def test_the_next_step_has_the_new_rate_also_under_a_loss_scale(legacy, tmp_path):
    wrap = None if legacy else loss_scaled  # Keras 2 saves nothing of a wrapper there.
    source, target = Run(OLD, legacy, wrap), Run(NEW, legacy, wrap)
    for run in (source, target):
        run.model.optimizer.build([run.variable])
    source.apply(5)
    with pytest.warns(OptiframeWarning, match="another spec") as said:
        move(source, target, "weights.h5", tmp_path)
    assert [x.category for x in said].count(OptiframeWarning) == 1
    target.apply()
    assert target.optimizer.metrics["lr"] == pytest.approx(9.95e-5)


@each_way
def test_the_same_spec_keeps_what_was_written_before_or_after_the_load(legacy, way, tmp_path):
    source, target = Run(OLD, legacy).build(), Run(OLD, legacy)
    source.optimizer.learning_rate = 0.03
    move(source, target, way, tmp_path)
    target.optimizer.beta_1 = 0.25
    settings = target.build().optimizer.hyperparams
    assert [settings["lr"], settings["betas[0]"]] == pytest.approx([0.03, 0.25])


@pytest.mark.parametrize("way", [way for way in WAYS if way != "set_weights"])
def test_an_optimizer_that_is_not_built_saves_its_spec_and_what_it_loaded(legacy, way, tmp_path):
    fresh, lower = Run(OLD, legacy), Run(NEW, legacy).build()
    with pytest.warns(OptiframeWarning, match="another spec"):
        move(fresh, lower, way, tmp_path)
    assert lower.optimizer.hyperparams["lr"] == pytest.approx(1e-4)

    source, between, target = (Run(SLOW, legacy) for _ in range(3))
    source.optimizer.hyperparams["lookahead.step_size"] = 0.25
    source.apply()
    move(source, between, way, tmp_path)
    move(between, target, way, tmp_path)
    assert target.apply() == 1 - 0.25 * 0.5


@pytest.mark.skipif(not ON_TENSORFLOW, reason="it needs TensorFlow's checkpoints")
@pytest.mark.parametrize("is_built", [False, True])
def test_a_weights_file_is_saved_again_as_a_checkpoint_before_build(legacy, is_built, tmp_path):
    source, between, target = (Run(SLOW, legacy) for _ in range(3))
    source.apply()
    move(source, between, "weights.h5", tmp_path)
    move(between, target.build() if is_built else target, "checkpoint", tmp_path)
    assert target.apply() == 0.75


@each_way
@pytest.mark.parametrize("edit", [{"momentum": 0.9, "lr_in_momentum": True}, {"name": "lion"}])
def test_slots_that_would_change_their_meaning_are_refused(legacy, way, edit, tmp_path):
    source = Run({"name": "sgd", "momentum": 0.9}, legacy).build()
    target = Run({"name": "sgd"} | edit, legacy).build()
    source.optimizer.iterations.assign(5)
    before = target.state()
    with pytest.raises(ValueError, match="another meaning"):
        move(source, target, way, tmp_path)
    np.testing.assert_equal(target.state(), before)


@each_way
def test_only_one_side_may_have_samples_and_remainders(legacy, way, tmp_path):
    spec = {"name": "sgd", "lr": 2**-10}
    narrow, other = (Run(spec, legacy, dtype="float16") for _ in range(2))
    plain = Run(spec | {"precision": {"weights": "nearest"}}, legacy, dtype="float16").build()
    narrow.apply(2, 0.125)
    other.apply(1, 0.125)
    warnings.filterwarnings("ignore", "the run goes on under another spec")
    for source, target in ((narrow, plain), (plain, other)):
        if status := move(source, target, way, tmp_path):
            status.expect_partial()
        assert target.optimizer.metrics["step"] == 2
    assert not any(x.numpy().any() for x in other.optimizer.storage.slots[0].values())


def test_a_file_without_an_optimizer_leaves_the_state(legacy, tmp_path):
    source, target = Run("sgd", legacy), Run(OLD, legacy).build()
    source.model.optimizer = None
    target.optimizer.iterations.assign(5)
    move(source, target, "weights.h5", tmp_path)
    assert int(target.optimizer.iterations.numpy()) == 5


def test_state_that_does_not_fit_is_refused_at_each_step(legacy, tmp_path):
    target = Run({"name": "sgd", "lr": 0.25}, legacy)
    move(Run(SLOW, legacy).build(), target, "weights.h5", tmp_path)
    for _ in range(2):
        with pytest.raises(CheckpointError, match="do not fit"):
            target.apply()
    assert target.weight == 1


@pytest.mark.usefixtures("ctrl_c")
def test_an_interrupt_leaves_a_load_whole(legacy, monkeypatch):
    source, target = Run(OLD, legacy).build(), Run(OLD, legacy).build()
    source.optimizer.storage.write_slots(0, {"exp_avg_sq": np.ones((1, 1))})
    source.optimizer.iterations.assign(5)
    assign = loading.assign

    def interrupted(variable, value):
        monkeypatch.undo()
        assign(variable, value)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(loading, "assign", interrupted)
    with pytest.raises(KeyboardInterrupt):
        target.optimizer.set_weights(source.state())
    np.testing.assert_equal(target.state(), source.state())


def test_a_load_inside_averaged_is_refused(legacy):
    run = Run({"name": "sgd", "moving_average": True}, legacy).build()
    state = run.state()
    with run.optimizer.averaged(), pytest.raises(RuntimeError, match="loading cannot be used"):
        run.optimizer.set_weights(state)
