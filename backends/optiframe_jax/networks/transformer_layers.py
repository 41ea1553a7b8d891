"""The Decision Transformer's built-in network, in flax NNX's layers."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from optiframe.base.ops import Array
from optiframe.transformer.batch import parts_of
from optiframe.transformer.config import Config, Image, images, n_features
from optiframe.transformer.learner import NORM_EPSILON, OBSERVATION_TOKENS

_ACTIVATIONS = {"relu": jax.nn.relu, "gelu": functools.partial(jax.nn.gelu, approximate=False)}
_List = getattr(nnx, "List", list)  # Before flax 0.12, modules held plain lists.


class Layers:
    """Makes layers that start at zero: the core draws the weights, and a draw here compiles."""

    def __init__(self, config: Config) -> None:
        self._width, self._rngs = config.width, nnx.Rngs(0)
        self._shared = {"param_dtype": jnp.dtype(config.dtype), "rngs": self._rngs}

    def linear(self, inputs: int, outputs: int) -> nnx.Linear:
        return nnx.Linear(inputs, outputs, kernel_init=nnx.initializers.zeros, **self._shared)

    def convolution(self, inputs: int, filters: int, kernel: int, stride: int) -> nnx.Conv:
        options = {"padding": "VALID", "kernel_init": nnx.initializers.zeros, **self._shared}
        return nnx.Conv(inputs, filters, (kernel, kernel), stride, **options)

    def embed(self, rows: int) -> nnx.Embed:
        return nnx.Embed(rows, self._width, embedding_init=nnx.initializers.zeros, **self._shared)

    def norm(self) -> nnx.LayerNorm:
        options = {"epsilon": NORM_EPSILON, "use_fast_variance": False}
        return nnx.LayerNorm(self._width, **options, **self._shared)

    def dropout(self, rate: float) -> nnx.Dropout:
        return nnx.Dropout(rate, rngs=self._rngs)


class Block(nnx.Module):
    def __init__(self, config: Config, make: Layers, last: bool) -> None:
        width = config.width
        self.config, self.last = config, last
        self.attention_norm = make.norm()
        self.query, self.key, self.value, self.out = (make.linear(width, width) for _ in range(4))
        self.mlp_norm = make.norm()
        self.expand, self.contract = make.linear(width, 4 * width), make.linear(4 * width, width)
        self.attention_dropout = make.dropout(config.attention_dropout)
        self.dropout = make.dropout(config.residual_dropout)

    def __call__(self, x: Array, visible: Array) -> Array:
        def heads(y: Array) -> Array:
            return y.reshape(*y.shape[:2], self.config.heads, -1)

        asked = OBSERVATION_TOKENS if self.last else slice(None)
        normed, x = self.attention_norm(x), x[:, asked]
        query, key = heads(self.query(normed[:, asked])), heads(self.key(normed))
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) * query.shape[-1] ** -0.5
        shares = jax.nn.softmax(jnp.where(visible[:, :, asked], scores, -jnp.inf))
        value = heads(self.value(normed))
        attended = jnp.einsum("bhqk,bkhd->bqhd", self.attention_dropout(shares), value)
        x = x + self.dropout(self.out(attended.reshape(x.shape)))
        expanded = _ACTIVATIONS[self.config.activation](self.expand(self.mlp_norm(x)))
        return x + self.dropout(self.contract(expanded))


def _convolutions(config: Config, image: Image, make: Layers) -> Any:
    layers = config.encoder_convolutions
    inputs = [image.channels, *(filters for filters, *_ in layers)]
    return _List([make.convolution(size, *x) for size, x in zip(inputs, layers, strict=False)])


class Network(nnx.Module):
    def __init__(self, config: Config) -> None:
        self.config, width, make = config, config.width, Layers(config)
        self.images = _List([_convolutions(config, x, make) for x in images(config).values()])
        sizes = [n_features(config), *config.encoder_units]
        self.encoder = _List([make.linear(*pair) for pair in itertools.pairwise(sizes)])
        self.observation = make.linear(sizes[-1], width)
        size = config.action_size
        self.action = make.embed(size) if config.discrete else make.linear(size, width)
        self.return_to_go = make.linear(1, width)
        self.timestep = make.embed(config.max_timestep + 1)
        if config.position_encoding == "global":
            self.slot = make.embed(config.context_size)
        self.embedding_norm = make.norm()
        self.dropout = make.dropout(config.embedding_dropout)
        count = config.layers
        self.blocks = _List([Block(config, make, index == count - 1) for index in range(count)])
        self.final_norm = make.norm()
        self.head = make.linear(width, size)

    def __call__(self, inputs: Mapping[str, Any]) -> Array:
        config, masks, timesteps = self.config, inputs["masks"], inputs["timesteps"]
        parts = list(parts_of(inputs["observations"]))
        for (at, image), layers in zip(images(config).items(), self.images, strict=True):
            x = jnp.moveaxis(parts[at], 2, -1) if image.channels_first else parts[at]
            for layer in layers:
                x = _ACTIVATIONS[config.activation](layer(x.reshape(-1, *x.shape[-3:])))
            parts[at] = x
        encoded = jnp.concatenate([part.reshape(*masks.shape, -1) for part in parts], -1)
        for layer in self.encoder:
            encoded = _ACTIVATIONS[config.activation](layer(encoded))
        returns = self.return_to_go(inputs["returns_to_go"][..., None])
        x = jnp.stack([returns, self.observation(encoded), self.action(inputs["actions"])], 2)
        x = jnp.tanh(x) if config.embedding_activation else x
        if config.position_encoding == "global":
            slots = self.slot(jnp.arange(config.context_size))
            position = self.timestep(timesteps.max(1, keepdims=True)) + slots
        else:
            position = self.timestep(timesteps)
        x = (x + position[:, :, None]).reshape(x.shape[0], -1, config.width)
        x = self.dropout(self.embedding_norm(x[:, :-1]))  # Nothing follows the last action.
        token = jnp.arange(x.shape[1])
        # Padding sees itself, since a softmax over nothing is NaN.
        visible = (token[:, None] > token) & masks[:, token // 3][:, None, None]
        visible |= token[:, None] == token
        for block in self.blocks:
            x = block(x, visible)
        outputs = self.head(self.final_norm(x))
        return outputs if config.discrete else jnp.tanh(outputs)
