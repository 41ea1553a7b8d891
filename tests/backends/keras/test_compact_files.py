"""Compact state in Keras's and TensorFlow's own files."""

import numpy as np
import pytest

from optiframe import CheckpointError, to_keras
from support.keras_runs import ON_TENSORFLOW, each_generation, library

pytestmark = [pytest.mark.long, each_generation]
X = np.random.default_rng(0).integers(0, 100, (8, 1))


def network(state, legacy, name="adamw"):
    lib = library(legacy)
    model = lib.Sequential([lib.Input((1,), dtype="int32"), lib.layers.Embedding(100, 64)])
    model.add(lib.layers.Dense(64))
    rng = np.random.default_rng(1)
    model.set_weights([rng.normal(size=x.shape) for x in model.get_weights()])
    model.compile(to_keras({"name": name, "precision": {"state": state}}, legacy=legacy), "mse")
    return model


def fit(model):
    model.fit(X, np.zeros((8, 1, 64)), batch_size=4, shuffle=False, verbose=0)
    return np.concatenate([x.ravel() for x in model.get_weights()])


def variables(model, legacy):
    return model.optimizer.weights if legacy else model.optimizer.variables


@pytest.mark.parametrize("state", ["bfloat16", "8bit"])
def test_each_kind_of_file_resumes_bit_for_bit(legacy, state, tmp_path):
    fit(whole := network(state, legacy, "lazyadam"))
    large = {
        str(getattr(x.dtype, "name", x.dtype))
        for x in variables(whole, legacy)
        if np.prod(x.shape) > 4000
    }
    assert large == {state.replace("8bit", "int8")}
    whole.save(path := str(tmp_path / "run.keras"))
    resumed = [library(legacy).models.load_model(path)]
    if legacy:
        whole.save(path := str(tmp_path / "run.h5"))
        resumed.append(library(legacy).models.load_model(path))
    if ON_TENSORFLOW:
        import tensorflow as tf

        resumed.append(other := network(state, legacy, "lazyadam"))
        saved, loaded = (
            tf.train.Checkpoint(model=x, optimizer=x.optimizer) for x in (whole, other)
        )
        loaded.read(saved.write(str(tmp_path / "saved")))
    expected = fit(whole)
    for model in resumed:
        np.testing.assert_array_equal(fit(model), expected)


def test_values_of_another_precision_are_refused_with_the_remedy(legacy):
    source, target = network("8bit", legacy), network("float32", legacy)
    fit(source), fit(target)
    with pytest.raises(CheckpointError, match=r"another precision\.state"):
        target.optimizer.set_weights([x.numpy() for x in variables(source, legacy)])
