"""`compare` on the optimizers of Keras 2 and Addons."""

import pytest
import tensorflow as tf
import tensorflow_addons as tfa

import optiframe

legacy = tf.keras.optimizers.legacy


def compare(a, b):
    return optiframe.compare(a, b, steps=8, horizon=100, quiet=True)


def test_addons_ranger_is_its_dialect_and_not_plain_radam():
    ranger = tfa.optimizers.Lookahead(tfa.optimizers.RectifiedAdam(0.01))
    spec = {"dialect": "tfa", "name": "RectifiedAdam", "learning_rate": 0.01}
    assert compare(ranger, spec).causes == ["lookahead"]
    assert compare(ranger, spec | {"lookahead": True})


def test_a_gradient_transformer_is_kept():
    doubling = legacy.SGD(0.1, gradient_transformers=[lambda pairs: [(2 * g, v) for g, v in pairs]])
    assert [(x.key, x.b) for x in compare(legacy.SGD(0.1), doubling).findings] == [("lr", 0.2)]


class Halving(tf.keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return tf.where(step < 70, 0.5, 0.25)

    def get_config(self):
        return {}


def test_a_schedule_of_ones_own_is_followed_inside_a_wrapper_and_under_a_decay():
    rate = {"schedule": "piecewise", "boundaries": [70], "values": [0.5, 0.25]}
    spec = {"name": "sgd", "lr": rate, "lookahead": True}

    def wrapped():
        return tfa.optimizers.Lookahead(legacy.SGD(Halving()))

    assert compare(wrapped, spec)
    assert compare(wrapped, spec | {"lr": 0.5}).first_step == 71
    decaying = legacy.SGD(Halving(), decay=3e-7)
    assert compare(decaying, {"name": "sgd", "lr": rate}).first_step == 2


def test_a_fix_for_an_optimizer_that_is_not_legacy():
    report = compare(legacy.SGD(0.1), tf.keras.optimizers.SGD(0.2))
    assert [x.fix for x in report.findings] == ["in b, pass learning_rate=0.1"]


def test_the_average_of_swa():
    def swa(start):
        return tfa.optimizers.SWA(legacy.SGD(0.1), start_averaging=start, average_period=2)

    assert compare(swa(20), swa(20))
    report = compare(swa(20), swa(30))
    assert (report.is_in_average, report.causes) == (True, ["moving_average.start_step"])


def test_a_decay_that_follows_a_count_of_the_loop_is_refused():
    """Addons' manual writes a schedule so, and a copy would stay at its first value."""
    step = tf.Variable(0)
    original = tfa.optimizers.AdamW(lambda: 1e-4 * Halving()(step), 1e-3)
    with pytest.raises(ValueError, match="weight_decay is a function without arguments"):
        compare(original, tfa.optimizers.AdamW(5e-5, 1e-3))
