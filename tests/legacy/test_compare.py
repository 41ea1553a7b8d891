"""`compare` on the optimizers of Keras 2 and Addons."""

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
