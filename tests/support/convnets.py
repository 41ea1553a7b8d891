"""One small network with convolution, norm, dense and embedding layers, in every framework.

Its two hidden kernels are square and alike, so neither a missed transposition nor a swap of the
two shows in the shapes.
"""

import ast
import re

import numpy as np

import optiframe

FULL_CHAIN = {
    "name": "adamw",
    "lr": {"schedule": "cosine", "peak": 0.02, "warmup_steps": 2, "steps": 12},
    "clip_norm": 0.5,
    "weight_decay": {"value": 0.1, "exclude": ["bias", "norm", "embedding"]},
    "lookahead": {"period": 2},
    "moving_average": {"decay": 0.9},
}

_rng = np.random.default_rng(0)
IMAGES = _rng.normal(size=(6, 5, 4, 3))
TOKENS = _rng.integers(3, size=6)
TARGETS = _rng.normal(size=(6, 3))


def torch_net():
    import torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(3, 3, 3)
            self.table = nn.Embedding(3, 3)
            self.norm = nn.LayerNorm(3, eps=2**-10)
            self.fc1 = nn.Linear(3, 3)
            self.fc2 = nn.Linear(3, 3)

        def forward(self, images, tokens):
            x = self.conv(images.permute(0, 3, 1, 2)).tanh().mean((2, 3)) + self.table(tokens)
            return self.fc2(self.fc1(self.norm(x)).tanh())

    torch.manual_seed(0)
    return Net().double(), lambda net: net(torch.tensor(IMAGES), torch.tensor(TOKENS))


def keras_net():
    import keras
    from keras import layers

    images, tokens = keras.Input((5, 4, 3)), keras.Input((), dtype="int32")
    x = layers.Conv2D(3, 3, activation="tanh", dtype="float64")(images)
    x = keras.ops.mean(x, (1, 2)) + layers.Embedding(3, 3, dtype="float64")(tokens)
    x = layers.LayerNormalization(epsilon=2**-10, dtype="float64")(x)
    x = layers.Dense(3, "tanh", dtype="float64")(x)
    model = keras.Model([images, tokens], layers.Dense(3, dtype="float64")(x))
    return model, lambda model: model([IMAGES, TOKENS])


def jax_net():
    import flax.linen as nn
    import jax

    class Net(nn.Module):
        @nn.compact
        def __call__(self, images, tokens):
            x = nn.Conv(3, (3, 3), padding="VALID", param_dtype=float)(images)
            x = nn.tanh(x).mean((1, 2)) + nn.Embed(3, 3, param_dtype=float)(tokens)
            x = nn.LayerNorm(epsilon=2**-10, param_dtype=float)(x)
            x = nn.tanh(nn.Dense(3, param_dtype=float)(x))
            return nn.Dense(3, param_dtype=float)(x)

    params = jax.jit(Net().init)(jax.random.key(0), IMAGES, TOKENS)
    return params, jax.jit(lambda params: Net().apply(params, IMAGES, TOKENS))


def build(framework):
    """A fresh float64 model, and the function that gives its outputs."""
    return {"torch": torch_net, "keras": keras_net, "jax": jax_net}[framework]()


def squared_error(outputs):
    errors = outputs - (outputs.new_tensor(TARGETS) if hasattr(outputs, "new_tensor") else TARGETS)
    return sum(sum(errors * errors)) / len(TARGETS)


def names_in(error):
    """The argument that an error offers for pasting."""
    return ast.literal_eval(re.search(r"names=(\{.*?\})", str(error))[1])


class Run:
    def __init__(self, framework, spec=FULL_CHAIN):
        model, self.forward = build(framework)
        self.optimizer = optiframe.Optimizer(spec, model)

    def train(self, steps):
        for _ in range(steps):
            self.optimizer.minimize(lambda model: squared_error(self.forward(model)))
        return self
