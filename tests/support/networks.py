"""The same small float64 networks on each framework, and a perceptron worked out in NumPy."""

import itertools

import numpy as np

import support

_KINDS = {"torch": ["torch"], "keras": ["keras"], "jax": ["linen", "nnx"]}
KINDS = [kind for backend in support.BACKENDS for kind in _KINDS.get(backend, [])]
SIZES = (3, 5, 2)


def mlp(kind, sizes=SIZES, dropout=0.0, batch_norm=False):
    """A `make_network` for dense layers with tanh between them; the extras follow the first."""
    return globals()[f"_{kind}_mlp"](list(itertools.pairwise(sizes)), dropout, batch_norm)


def _torch_mlp(pairs, dropout, batch_norm):
    from torch import nn

    def make():
        layers = [nn.Linear(*pairs[0])]
        layers += [nn.BatchNorm1d(pairs[0][1], momentum=0.5)] * batch_norm
        layers += [nn.Dropout(dropout)] * bool(dropout)
        for pair in pairs[1:]:
            layers += [nn.Tanh(), nn.Linear(*pair)]
        return nn.Sequential(*layers).double()

    return make


def _keras_mlp(pairs, dropout, batch_norm):
    import keras
    from keras import layers

    def make():
        wide = {"dtype": "float64"}
        stack = [keras.Input(pairs[0][:1], **wide), layers.Dense(pairs[0][1], **wide)]
        stack += [layers.BatchNormalization(momentum=0.5, epsilon=1e-5, **wide)] * batch_norm
        stack += [layers.Dropout(dropout, **wide)] * bool(dropout)
        for _, size in pairs[1:]:
            stack += [layers.Activation("tanh", **wide), layers.Dense(size, **wide)]
        return keras.Sequential(stack)

    return make


def _linen_mlp(pairs, dropout, batch_norm):
    from flax import linen

    class Mlp(linen.Module):
        @linen.compact
        def __call__(self, x, train):
            x = linen.Dense(pairs[0][1], param_dtype="float64")(x)
            if batch_norm:
                wide = {"param_dtype": "float64", "force_float32_reductions": False}
                x = linen.BatchNorm(not train, momentum=0.5, **wide)(x)
            x = linen.Dropout(dropout, deterministic=not train)(x)
            for _, size in pairs[1:]:
                x = linen.Dense(size, param_dtype="float64")(linen.tanh(x))
            return x

    return Mlp


def _nnx_mlp(pairs, dropout, batch_norm):
    from flax import nnx

    class Mlp(nnx.Module):
        def __init__(self, seed):
            given = {"rngs": nnx.Rngs(seed), "param_dtype": "float64"}
            self.start = nnx.Linear(*pairs[0], **given)  # Declared first, but sorted last.
            self.norm = nnx.BatchNorm(pairs[0][1], momentum=0.5, **given) if batch_norm else None
            self.dropout = nnx.Dropout(dropout, rngs=nnx.Rngs(0))
            self.rest = nnx.List([nnx.Linear(*pair, **given) for pair in pairs[1:]])

        def __call__(self, x):
            x = self.start(x)
            x = self.dropout(self.norm(x) if self.norm else x)
            for layer in self.rest:
                x = layer(nnx.tanh(x))
            return x

    return Mlp


def data(n=20, sizes=SIZES, seed=0):
    generator = np.random.default_rng(seed)
    return generator.normal(size=(n, sizes[0])), generator.normal(size=(n, sizes[-1]))


def some_weights(*shape, seed=1):
    return np.random.default_rng(seed).normal(scale=0.5, size=shape)


def forward(flat, x, sizes=SIZES):
    """`mlp` with these flat weights. It takes complex ones, for `derivative`."""
    for number, (n_in, n_out) in enumerate(itertools.pairwise(sizes)):
        kernel, bias, flat = np.split(flat, [n_in * n_out, (n_in + 1) * n_out])
        x = (np.tanh(x) if number else x) @ kernel.reshape(n_out, n_in).T + bias
    return x


def derivative(function, flat):
    """By complex steps, so exact to rounding. The weights are the last axis."""
    return np.stack([function(flat + 1e-30j * e).imag * 1e30 for e in np.eye(len(flat))], -1)
