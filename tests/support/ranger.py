"""A Keras 2 model with Addons' Lookahead. Run in the legacy environment, this writes its recording.

The saved file is that of format 1, and stays as it is.
"""

import sys

import numpy as np

import optiframe
from support import ROOT

PATH = ROOT / "tests/data/recording-1.safetensors"


def record(path):
    import tensorflow as tf
    import tensorflow_addons as tfa

    tf.keras.utils.set_random_seed(0)
    layers = tf.keras.layers
    parts = [
        layers.Input((3,)),
        layers.Dense(4, name="hidden"),
        layers.BatchNormalization(name="norm"),
        layers.Activation("tanh", name="tanh"),
        layers.Dense(2, name="head"),
    ]
    model, random = tf.keras.Sequential(parts, name="model"), np.random.default_rng(0)
    optiframe.record(
        path,
        model,
        loss=lambda model, x, y: tf.reduce_mean((model(x, training=True) - y) ** 2),
        batch=(random.normal(size=(6, 3)), random.normal(size=(6, 2))),
        optimizer=tfa.optimizers.Lookahead(tfa.optimizers.RectifiedAdam(0.01), sync_period=6),
    )


if __name__ == "__main__":
    record(sys.argv[1])
