"""The Decision Transformer's built-in network, in Keras 3's layers."""

import math
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from optiframe.base.ops import Array
from optiframe.transformer.batch import parts_of
from optiframe.transformer.config import Config, Image, images
from optiframe.transformer.learner import NORM_EPSILON, OBSERVATION_TOKENS


def _gelu(x: Array) -> Array:
    """The exact GELU. TensorFlow's rounds the square root of 2 to float32, whatever the dtype."""
    return x * (1 + ops.erf(x * 2**-0.5)) / 2


def _function(activation: str | None) -> Any:
    return _gelu if activation == "gelu" else activation


class Layers:
    """Makes layers that start at zero, since the core draws the weights."""

    def __init__(self, config: Config) -> None:
        self._width, self._dtype = config.width, config.dtype

    def dense(self, outputs: int, activation: str | None = None) -> layers.Dense:
        return layers.Dense(
            outputs, _function(activation), kernel_initializer="zeros", dtype=self._dtype
        )

    def convolution(self, filters: int, kernel: int, stride: int, activation: str) -> layers.Conv2D:
        options = {"kernel_initializer": "zeros", "data_format": "channels_last"}
        return layers.Conv2D(
            filters, kernel, stride, activation=_function(activation), dtype=self._dtype, **options
        )

    def embedding(self, rows: int) -> layers.Embedding:
        return layers.Embedding(rows, self._width, "zeros", dtype=self._dtype)

    def norm(self) -> layers.LayerNormalization:
        return layers.LayerNormalization(epsilon=NORM_EPSILON, dtype=self._dtype)

    def dropout(self, rate: float) -> layers.Dropout:
        return layers.Dropout(rate, dtype=self._dtype)


class Block(layers.Layer):
    def __init__(self, config: Config, asked: slice) -> None:
        """`asked` are the tokens whose outputs are needed."""
        super().__init__(dtype=config.dtype)
        self.width, self.heads, self.asked, make = config.width, config.heads, asked, Layers(config)
        self.attention_norm = make.norm()
        self.query, self.key, self.value, self.out = (make.dense(self.width) for _ in range(4))
        self.mlp_norm = make.norm()
        self.expand = make.dense(4 * self.width, config.activation)
        self.contract = make.dense(self.width)
        self.attention_dropout = make.dropout(config.attention_dropout)
        self.dropout = make.dropout(config.residual_dropout)
        self.built = True  # The layers inside build themselves in the first call.

    def call(self, x: Array, visible: Array, training: bool = False) -> Array:
        size = self.width // self.heads

        def heads(y: Array) -> Array:
            return ops.reshape(y, (-1, y.shape[1], self.heads, size))

        normed, x = self.attention_norm(x), x[:, self.asked]
        query, key = heads(self.query(normed[:, self.asked])), heads(self.key(normed))
        scores = ops.einsum("bqhd,bkhd->bhqk", query, key) * size**-0.5
        shares = ops.softmax(ops.where(visible[:, :, self.asked], scores, -math.inf))
        shares = self.attention_dropout(shares, training=training)
        attended = ops.einsum("bhqk,bkhd->bqhd", shares, heads(self.value(normed)))
        attended = self.out(ops.reshape(attended, (-1, *x.shape[1:])))
        x = x + self.dropout(attended, training=training)
        return x + self.dropout(self.contract(self.expand(self.mlp_norm(x))), training=training)


class Convolutions(layers.Layer):
    def __init__(self, config: Config, image: Image) -> None:
        super().__init__(dtype=config.dtype)
        self.image, self.depth = image, len(config.encoder_convolutions)
        for position, layer in enumerate(config.encoder_convolutions):  # Named as torch's are.
            setattr(self, str(position), Layers(config).convolution(*layer, config.activation))
        self.built = True

    def call(self, x: Array) -> Array:
        steps, x = x.shape[1], ops.reshape(x, (-1, *x.shape[2:]))
        x = ops.moveaxis(x, 1, -1) if self.image.channels_first else x
        for position in range(self.depth):
            x = getattr(self, str(position))(x)
        return ops.reshape(x, (-1, steps, self.image.features))


class Network(keras.Model):
    def __init__(self, config: Config) -> None:
        super().__init__(dtype=config.dtype)
        self.config, width, make = config, config.width, Layers(config)
        self.images = [Convolutions(config, image) for image in images(config).values()]
        self.encoder = [make.dense(units, config.activation) for units in config.encoder_units]
        self.observation = make.dense(width)
        self.action = make.embedding(config.action_size) if config.discrete else make.dense(width)
        self.return_to_go = make.dense(width)
        self.timestep = make.embedding(config.max_timestep + 1)
        if config.position_encoding == "global":
            self.slot = make.embedding(config.context_size)
        self.embedding_norm = make.norm()
        self.dropout = make.dropout(config.embedding_dropout)
        asked = [slice(None)] * (config.layers - 1) + [OBSERVATION_TOKENS]
        self.blocks = [Block(config, tokens) for tokens in asked]
        self.final_norm = make.norm()
        self.head = make.dense(config.action_size, None if config.discrete else "tanh")
        self.built = True

    def call(self, inputs: Mapping[str, Any], training: bool = False) -> Array:
        config, steps, timesteps = self.config, self.config.context_size, inputs["timesteps"]
        parts = parts_of(keras.tree.lists_to_tuples(inputs["observations"]))
        flat = [ops.reshape(part, (-1, steps, math.prod(part.shape[2:]))) for part in parts]
        for at, convolutions in zip(images(config), self.images, strict=True):
            flat[at] = convolutions(parts[at])
        encoded = ops.concatenate(flat, -1)
        for layer in self.encoder:
            encoded = layer(encoded)
        returns = self.return_to_go(inputs["returns_to_go"][..., None])
        x = ops.stack([returns, self.observation(encoded), self.action(inputs["actions"])], 2)
        x = ops.tanh(x) if config.embedding_activation else x
        if config.position_encoding == "global":
            slots = self.slot(ops.arange(steps))
            position = self.timestep(ops.max(timesteps, 1, keepdims=True)) + slots
        else:
            position = self.timestep(timesteps)
        x = ops.reshape(x + position[:, :, None], (-1, 3 * steps, config.width))
        x = self.embedding_norm(x[:, :-1])  # Nothing follows the last action.
        x = self.dropout(x, training=training)
        token = np.arange(3 * steps - 1)
        real = ops.take(inputs["masks"], token // 3, axis=1)[:, None, None]
        # Padding sees itself, since a softmax over nothing is NaN.
        visible = ops.logical_and(token[:, None] > token, real)
        visible = ops.logical_or(visible, token[:, None] == token)
        for block in self.blocks:
            x = block(x, visible, training=training)
        return self.head(self.final_norm(x))
