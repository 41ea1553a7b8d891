"""One run that moves from torch to JAX to Keras, and ends within 1e-8 of 60 steps in torch."""

import flax.linen
import jax
import keras
import numpy as np
import torch

import optiframe

jax.config.update("jax_enable_x64", True)
keras.config.set_floatx("float64")

spec = {
    "name": "adamw",
    "lr": {"schedule": "cosine", "peak": 0.01, "warmup_steps": 5, "steps": 60},
    "clip_norm": 1.0,
    "weight_decay": {"value": 0.1, "exclude": ["bias", "norm"]},
    "lookahead": {"period": 6},
    "moving_average": {"decay": 0.9},
}
rng = np.random.default_rng(0)
images, targets = rng.normal(size=(16, 8, 8, 3)), rng.normal(size=(16, 4))


def torch_network():
    nn = torch.nn
    torch.manual_seed(0)
    features = [nn.Conv2d(3, 4, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    head = [nn.LayerNorm(4, eps=1e-3), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)]
    return nn.Sequential(*features, *head).double()


def torch_loss(model):
    outputs = model(torch.tensor(images).permute(0, 3, 1, 2))
    return ((outputs - torch.tensor(targets)) ** 2).mean()


class FlaxNetwork(flax.linen.Module):
    @flax.linen.compact
    def __call__(self, x):
        nn = flax.linen
        x = nn.tanh(nn.Conv(4, (3, 3), padding="VALID", param_dtype=float)(x)).mean((1, 2))
        x = nn.LayerNorm(epsilon=1e-3, param_dtype=float)(x)
        x = nn.tanh(nn.Dense(4, param_dtype=float)(x))
        return nn.Dense(4, param_dtype=float)(x)


@jax.jit
def flax_loss(params):
    return ((FlaxNetwork().apply(params, images) - targets) ** 2).mean()


keras_network = keras.Sequential(
    [
        keras.Input((8, 8, 3)),
        keras.layers.Conv2D(4, 3, activation="tanh", dtype="float64"),
        keras.layers.GlobalAveragePooling2D(dtype="float64"),
        keras.layers.LayerNormalization(epsilon=1e-3, dtype="float64"),
        keras.layers.Dense(4, "tanh", dtype="float64"),
        keras.layers.Dense(4, dtype="float64"),
    ]
)


def keras_loss(model):
    return keras.ops.mean((model(images) - targets) ** 2)


optiframe.Optimizer(spec, torch_network()).save("run.safetensors", params=True)
for model, loss in [
    (torch_network(), torch_loss),
    (jax.jit(FlaxNetwork().init)(jax.random.key(0), images), flax_loss),
    (keras_network, keras_loss),
]:
    opt = optiframe.Optimizer(spec, model)
    opt.load("run.safetensors", names="in_order")  # flax's Dense_0 does come before Dense_1.
    for _ in range(20):
        opt.minimize(loss)
    opt.save("run.safetensors", params=True)

moved, unbroken = (optiframe.Optimizer(spec, torch_network()) for _ in range(2))
moved.load("run.safetensors")
for _ in range(60):
    unbroken.minimize(torch_loss)

exact = {"rtol": 0, "atol": 1e-8}
torch.testing.assert_close(moved.params.state_dict(), unbroken.params.state_dict(), **exact)
torch.testing.assert_close(moved.average, unbroken.average, **exact)
