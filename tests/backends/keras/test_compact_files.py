"""Compact state in Keras's and TensorFlow's own files."""

import keras
import numpy as np
import pytest

from optiframe import CheckpointError, SpecError, to_keras
from support.keras_runs import ON_TENSORFLOW

pytestmark = pytest.mark.long
X = np.random.default_rng(0).integers(0, 100, (8, 1))


def network(state, name="adamw"):
    model = keras.Sequential([keras.Input((1,), dtype="int32"), keras.layers.Embedding(100, 64)])
    model.add(keras.layers.Dense(64))
    rng = np.random.default_rng(1)
    model.set_weights([rng.normal(size=x.shape) for x in model.get_weights()])
    model.compile(to_keras({"name": name, "precision": {"state": state}}), "mse")
    return model


def fit(model):
    model.fit(X, np.zeros((8, 1, 64)), batch_size=4, shuffle=False, verbose=0)
    return np.concatenate([x.ravel() for x in model.get_weights()])


def restore(source, target, folder):
    import tensorflow as tf

    saved, loaded = (tf.train.Checkpoint(model=x, optimizer=x.optimizer) for x in (source, target))
    loaded.read(saved.write(str(folder / "saved")))
    return target


@pytest.mark.parametrize("state", ["bfloat16", "8bit"])
def test_each_kind_of_file_resumes_bit_for_bit(state, tmp_path):
    fit(whole := network(state, "lazyadam"))
    large = {x.dtype for x in whole.optimizer.variables if np.prod(x.shape) > 4000}
    assert large == {state.replace("8bit", "int8")}
    whole.save(tmp_path / "run.keras")
    resumed = [keras.models.load_model(tmp_path / "run.keras")]
    if ON_TENSORFLOW:
        resumed.append(restore(whole, network(state, "lazyadam"), tmp_path))
    expected = fit(whole)
    for model in resumed:
        np.testing.assert_array_equal(fit(model), expected)


def test_values_of_another_precision_are_refused_with_the_remedy(tmp_path):
    source, target = network("8bit"), network("float32")
    fit(source), fit(target)
    with pytest.raises(CheckpointError, match=r"another precision\.state"):
        target.optimizer.set_weights([x.numpy() for x in source.optimizer.variables])
    if ON_TENSORFLOW:
        with pytest.raises(CheckpointError, match=r"another precision\.state"):
            restore(source, target, tmp_path)


@pytest.mark.skipif(not ON_TENSORFLOW, reason="Keras 2 runs only on TensorFlow")
def test_keras_2_is_refused():
    groups = [{"match": "kernel", "precision": {"state": "bfloat16"}}]
    with pytest.raises(SpecError, match="Keras 2 cannot have compact state"):
        to_keras({"name": "adam", "groups": groups}, legacy=True)
