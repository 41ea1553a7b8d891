"""A run under TensorFlow Addons goes on under optiframe as it would have."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_addons as tfa

import optiframe
from support import run, to_numpy

addons, legacy = tfa.optimizers, tf.keras.optimizers.legacy
STOCK = {
    "adamw": lambda: addons.AdamW(2**-6, 2**-4),
    "sgdw": lambda: addons.SGDW(2**-6, 2**-4, 0.5),
    "lamb": lambda: addons.LAMB(2**-4),
    "lazyadam": lambda: addons.LazyAdam(2**-4),
    "ranger": lambda: addons.Lookahead(addons.RectifiedAdam(2**-4), sync_period=5),
    "average": lambda: addons.MovingAverage(legacy.Adam(2**-4), average_decay=0.75),
    "adabelief": lambda: addons.AdaBelief(2**-4, amsgrad=True),
    "yogi": lambda: addons.Yogi(2**-4),
    "yogi without momentum": lambda: addons.Yogi(2**-4, 0.0),
    "novograd": lambda: addons.NovoGrad(2**-4, amsgrad=True),
    "cocob": addons.COCOB,
    "proximal adagrad": lambda: addons.ProximalAdagrad(2**-4, 0.5, 0.25),
    "conditional gradient": lambda: addons.ConditionalGradient(0.75),
    "keras 2.15": lambda: tf.keras.optimizers.RMSprop(2**-4, momentum=0.5, centered=True),
}


@pytest.mark.parametrize("name", STOCK)
def test_the_run_goes_on(name, tmp_path):
    start, *grads = np.random.default_rng(0).normal(size=(12, 3, 2))
    stock, weight = STOCK[name](), tf.Variable(start, name="w")
    for grad in grads[:7]:
        stock.apply_gradients([(tf.constant(grad), weight)])
    adopted = optiframe.Optimizer(optiframe.from_native(stock), {"w": weight})
    adopted.adopt(stock)
    adopted.save(tmp_path / "run", params=True)
    optimizer = optiframe.Optimizer(adopted.spec, {"w": tf.Variable(start)})
    optimizer.load(tmp_path / "run")
    for grad in grads[7:]:
        stock.apply_gradients([(tf.constant(grad), weight)])
    found = run(optimizer, [{"w": grad} for grad in grads[7:]])["w"]
    np.testing.assert_allclose(found, weight, atol=2e-6)  # Keras 2 has float32 hyperparameters.
    if name == "average":
        average = to_numpy(optimizer.average)["w"]
        np.testing.assert_allclose(average, stock.get_slot(weight, "average"), atol=2e-6)
