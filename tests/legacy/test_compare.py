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
