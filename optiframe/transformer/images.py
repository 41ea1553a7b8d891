"""Which parts of an observation the convolutions read, and the sizes that come of it."""

import math
from typing import NamedTuple

from optiframe.transformer.config import Config

NATURE = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
"""Mnih et al. 2015, "Human-level control through deep reinforcement learning"."""


class Image(NamedTuple):
    """Each image has its own convolutions. Their last map is flattened with the channels last."""

    channels: int
    channels_first: bool
    features: int


def images(config: Config) -> dict[int, Image]:
    """By their position among the parts."""
    if not config.encoder_convolutions:
        return {}
    shapes = dict(enumerate(config.observation_shapes))
    found = {at: _image(shape, config) for at, shape in shapes.items() if len(shape) == 3}
    if not found:
        raise ValueError(
            "encoder_convolutions: they read the parts of an observation that have three axes, "
            f"and the data's have the shapes {[*shapes.values()]}. Give a grey image an axis of 1."
        )
    return found


def n_features(config: Config) -> int:
    """Of all parts, after the convolutions."""
    found, shapes = images(config), enumerate(config.observation_shapes)
    return sum(found[at].features if at in found else math.prod(shape) for at, shape in shapes)


def _image(shape: tuple[int, ...], config: Config) -> Image:
    if config.image_channels is None and not min(shape[0], shape[2]) < min(
        shape[1], max(shape[::2])
    ):
        raise ValueError(
            f"image_channels: an image of shape {shape} does not tell; pass 'first' or 'last'"
        )
    is_first = config.image_channels == "first" if config.image_channels else shape[0] < shape[2]
    channels, *sides = shape if is_first else (shape[2], *shape[:2])
    for _, kernel, stride in config.encoder_convolutions:
        if min(sides) < kernel:
            raise ValueError(
                f"encoder_convolutions: of an image of shape {shape}, {sides[0]} x {sides[1]} "
                f"pixels are left for a kernel of {kernel}"
            )
        sides = [(side - kernel) // stride + 1 for side in sides]
    return Image(channels, is_first, math.prod(sides) * config.encoder_convolutions[-1][0])
