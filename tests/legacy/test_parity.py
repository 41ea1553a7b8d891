"""`record` and `check_parity` on Keras 2. tests/parity checks ports against the saved recording."""

import numpy as np
import pytest
import tensorflow as tf

import optiframe
from optiframe.base import trees
from optiframe.checkpoint import file
from support import ranger

layers = tf.keras.layers


def test_a_fresh_recording_of_addons_lookahead_is_the_saved_one(tmp_path):
    ranger.record(tmp_path / "fresh")
    paths = tmp_path / "fresh", ranger.PATH
    fresh, saved = (file.read(path, "recording")[0] for path in paths)
    assert optiframe.Spec(fresh["optimizer"]["spec"]) == optiframe.Spec(saved["optimizer"]["spec"])
    fresh, saved = (trees.flatten([x["batch"], x["steps"]]) for x in (fresh, saved))
    assert fresh.keys() == saved.keys()
    for name, value in saved.items():
        if isinstance(value, np.ndarray):
            np.testing.assert_allclose(fresh[name], value, rtol=1e-4, atol=1e-6, err_msg=name)
        else:
            assert fresh[name] == value, name


def test_a_layer_of_keras_2_is_named():
    def model(**options):
        norm = layers.BatchNormalization(name="norm", **options)
        return tf.keras.Sequential(
            [layers.Input((5, 5, 1)), layers.Conv2D(2, 3, activation="relu"), norm]
        )

    def check(port):
        return optiframe.check_parity(
            networks=[model(), port],
            loss=lambda model, x: model(x, training=True) ** 3,
            batch=np.random.default_rng(0).normal(size=(4, 5, 5, 1)),
            optimizers=[tf.keras.optimizers.legacy.Adam(), tf.keras.optimizers.legacy.Adam()],
            steps=2,
        )

    assert check(model()).horizon == np.inf
    for key, value in {"epsilon": 1e-4, "momentum": 0.9}.items():
        with pytest.raises(AssertionError) as caught:
            check(model(**{key: value}))
        assert (caught.value.report.first_layer, caught.value.report.causes) == ("norm", [key])
