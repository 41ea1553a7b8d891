"""16-bit weights on Keras 2: its own files, and Addons' classes."""

import warnings

import pytest
import tensorflow as tf

import optiframe
from support import half_runs

NAMES = [name for name in half_runs.RUNS if name.startswith("keras2")]


@pytest.mark.parametrize("name", NAMES)
def test_a_run_that_was_saved_without_remainders_goes_on_with_them(name):
    assert half_runs.resumed(name, "format-1") == half_runs.END


@pytest.mark.parametrize("name", NAMES)
def test_a_file_holds_the_remainder(name, tmp_path):
    assert half_runs.interrupted(name, tmp_path) == half_runs.MOVED


def test_to_stock_refuses_to_lose_the_remainder():
    variables = [tf.Variable(tf.ones(1, tf.float16))]
    with pytest.raises(optiframe.SpecError, match=r"precision\.weights: .* float16 weights"):
        optiframe.to_stock("sgd", "keras2", variables)
    warnings.simplefilter("error", optiframe.OptiframeWarning)
    stock = optiframe.to_stock(
        {"name": "sgd", "precision": {"weights": "nearest"}}, "keras2", variables
    )
    assert type(stock) is tf.keras.optimizers.legacy.SGD
