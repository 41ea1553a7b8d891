"""The attributes of Keras's own optimizers on ours, in Keras 3 on any backend and in Keras 2."""

import keras
import numpy as np
import pytest

import support
from optiframe import OptiframeWarning, SpecError, to_keras
from optiframe.dialects.registry import DIALECTS
from optiframe_keras.attributes import NAMES
from support import to_numpy

LEGACY = keras.__version__.startswith("2")
FULL = {"name": "adamw", "weight_decay": 0.25, "clip_norm": {"value": 2, "per_tensor": True}}
FULL |= {"clip_value": 3, "moving_average": {"decay": 0.5, "overwrite_every": 7}, "accumulate": 2}


def built(spec, value=0.0):
    optimizer, weight = to_keras(spec, legacy=LEGACY), support.native("keras", [value], "float32")
    optimizer.build([weight])

    def step(grad):
        optimizer.apply_gradients([(np.float32([grad]), weight)])
        return to_numpy(weight).item()

    return optimizer, step


@pytest.mark.parametrize("is_built", [False, True])
def test_the_attributes_show_the_settings(is_built):
    optimizer = built(FULL)[0] if is_built else to_keras(FULL, legacy=LEGACY)
    expected = {"weight_decay": 0.25, "clipnorm": 2, "global_clipnorm": None, "clipvalue": 3}
    expected |= {"use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 7}
    expected |= {"gradient_accumulation_steps": 2, "beta_2": 0.999, "amsgrad": False}
    assert {name: getattr(optimizer, name) for name in expected} == expected
    assert not hasattr(optimizer, "momentum")


@pytest.mark.parametrize("name", ["betas", "clip_norm", *["lr"] * (not LEGACY)])
def test_a_specs_key_as_an_attribute_is_refused(name):
    with pytest.raises(SpecError, match=rf"no effect. Write optimizer.hyperparams\['{name}"):
        setattr(to_keras(FULL, legacy=LEGACY), name, 0.5)


def test_written_attributes_are_honoured():
    spec = {"name": "sgdw", "lr": 1, "momentum": 0.9, "clip_norm": 100, "weight_decay": 0}
    optimizer, step = built(spec)
    assert step(4) == -4
    optimizer.momentum, optimizer.global_clipnorm, optimizer.weight_decay = 0.5, 1, 0.25
    assert step(4) == pytest.approx(-3 - 2 - 1)
    assert optimizer.hyperparams["clip_norm"] == optimizer.global_clipnorm == 1
    clone = type(optimizer).from_config(optimizer.get_config())
    assert (clone.momentum, clone.global_clipnorm, clone.weight_decay) == (0.5, 1, 0.25)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("beta_1", 1.5, r"betas\[0\]"),
        ("momentum", 0.5, "adam has no such option"),
        ("clipnorm", 1.0, "put clip_norm in the spec"),
        ("use_ema", True, "put moving_average in the spec"),
        ("amsgrad", True, "put amsgrad in the spec"),
    ],
)
def test_other_writes_are_refused(name, value, message):
    with pytest.raises(SpecError, match=message):
        setattr(to_keras("adam", legacy=LEGACY), name, value)


def test_each_keyword_of_kerass_optimizers_is_an_attribute_that_we_watch():
    entries = [*DIALECTS["keras"].entries.values(), *DIALECTS["keras2"].entries.values()]
    keywords = {key for entry in entries for key in entry.keys}
    assert keywords - {*NAMES} == {"loss_scale_factor", "jit_compile", "is_legacy_optimizer"}


def test_written_settings_keep_their_meaning_under_another_spec():
    source, _ = built({"name": "sgd", "lr": 1, "clip_norm": 9, "clip_value": 1})
    source.clipvalue = 0.5
    target, step = built({"name": "sgdw", "lr": 1, "clip_value": 1, "weight_decay": 0.25}, 4)
    with pytest.warns(OptiframeWarning, match="under another spec"):
        target.set_weights([x.numpy() for x in (source.weights if LEGACY else source.variables)])
    assert (target.weight_decay, step(2)) == (0.25, 2.5)


def test_an_attribute_follows_its_schedule():
    momentum = {"schedule": "linear", "start": 0.25, "end": 0.75, "steps": 2}
    optimizer, step = built({"name": "sgd", "lr": 1, "momentum": momentum})
    step(1)
    assert (optimizer.momentum, step(0)) == (0.5, -1.5)


def test_the_average_and_reset_on_the_native_optimizer():
    spec = {"name": "sgd", "lr": 1, "momentum": 1, "moving_average": {"decay": 0.5}}
    optimizer, step = built(spec, 8)
    step(2)
    assert [to_numpy(x).item() for x in optimizer.average.values()] == [7]
    optimizer.reset()
    assert step(2) == 4
    assert [to_numpy(x).item() for x in optimizer.average.values()] == [5]


def test_a_callback_changes_a_setting_in_a_compiled_fit_which_is_saved(tmp_path):
    def network(optimizer):
        layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        model = keras.Sequential([keras.Input((1,)), layer])
        model.compile(optimizer, lambda _, output: output)
        return model

    def fit(model, *callbacks):
        model.fit(np.ones((1, 1)), np.ones((1, 1)), epochs=2, verbose=0, callbacks=callbacks)
        return model.get_weights()[0].item()

    spec = {"name": "sgd", "lr": 1, "clip_value": 1, "moving_average": {"decay": 0.5}}
    model, other = (network(to_keras(spec, legacy=LEGACY)) for _ in "12")

    def tighten(epoch, logs):
        model.optimizer.clipvalue = 0.25

    assert fit(model, keras.callbacks.LambdaCallback(on_epoch_end=tighten)) == -1.25
    path = str(tmp_path / ("weights" if LEGACY else "model.weights.h5"))
    model.save_weights(path)
    other.optimizer.build(other.trainable_variables)
    other.load_weights(path)
    assert other.optimizer.clipvalue == 0.25
