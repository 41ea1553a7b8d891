"""A Decision Transformer's settings, the shapes that the data adds, and the default optimizer."""

import math
from typing import Any, Literal, NamedTuple

from optiframe.base.fields import Beta, Count, Options, Period, Positive
from optiframe.spec import Spec

DEFAULT_LR = 6e-4
NATURE = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
"""From Mnih et al. 2015, "Human-level control through deep reinforcement learning"."""
Form = bool | tuple[str, ...]
"""How an observation holds its parts: a dict's sorted keys, or else whether it is a tuple."""


class Settings(Options, frozen=True, kw_only=True):
    """The plain-data arguments of `DecisionTransformer`."""

    context_size: Period
    width: Period
    layers: Period
    heads: Period
    batch_size: Period
    max_timestep: Period
    encoder_units: tuple[Period, ...]
    activation: Literal["relu", "gelu"]
    embedding_activation: Literal["tanh"] | None
    position_encoding: Literal["timestep", "global"]
    attention_dropout: Beta
    residual_dropout: Beta
    embedding_dropout: Beta
    observation_scaler: tuple[Literal["standard", "min_max", "pixel"] | None, ...]
    action_scaler: Literal["min_max"] | None
    reward_scale: Positive | None
    dtype: Literal["float32", "float64"]
    seed: Count
    encoder_convolutions: tuple[tuple[Period, Period, Period], ...] = ()
    """Each layer's filters, kernel size and stride."""
    image_channels: Literal["first", "last"] | None = None

    def check(self) -> None:
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        if self.image_channels and not self.encoder_convolutions:
            raise ValueError("image_channels needs encoder_convolutions")


class Config(Settings, frozen=True, kw_only=True):
    """The settings and shapes that a Decision Transformer's network is built from.

    The model makes its `Config` when it first sees data. You get it as `model.config`, and as the
    argument of your own `network` function. It cannot be changed.

    Besides the attributes below, a `Config` has each argument of `DecisionTransformer` under the
    same name, such as `context_size` and `width`. The exceptions are `backend`, `optimizer`, `lr`,
    `network` and `device`.

    Attributes:
        observation_shapes: A tuple with the shape of each array in one observation. It has one
            entry if an observation is a single array.
        observation_keys: The sorted keys of dict observations, in the order of
            `observation_shapes`. It is empty for other observations.
        is_tuple: Whether an observation is a tuple of arrays.
        discrete: Whether the actions are discrete.
        action_size: The number of discrete actions, or the length of a continuous action.
    """

    observation_shapes: tuple[tuple[Period, ...], ...]
    is_tuple: bool
    discrete: bool
    action_size: Period
    observation_keys: tuple[str, ...] = ()

    @property
    def form(self) -> Form:
        return self.observation_keys or self.is_tuple

    @property
    def action_shape(self) -> tuple[int, ...]:
        return () if self.discrete else (self.action_size,)


def gpt_recipe(peak: float, n_steps: int) -> Spec:
    """AdamW with clipping; warm-up over 5% of the run, then a cosine down to a tenth."""
    schedule: dict[str, Any] = {"schedule": "cosine", "peak": peak, "end": peak / 10}
    schedule |= {"steps": n_steps, "warmup_steps": n_steps // 20}
    return Spec(
        {
            "name": "adamw",
            "lr": schedule,
            "betas": [0.9, 0.95],
            "clip_norm": 1.0,
            "weight_decay": {"value": 0.1, "exclude": ["bias", "norm", "embedding"]},
        }
    )


class Image(NamedTuple):
    """A part of an observation that has its own convolutions."""

    channels: int
    channels_first: bool
    features: int
    """The length of the last layer's output, which is flattened with the channels last."""


def images(config: Config) -> dict[int, Image]:
    """The parts that convolutions read, by their position in the observation."""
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
    """The length of a flattened observation after the convolutions."""
    found, shapes = images(config), enumerate(config.observation_shapes)
    return sum(found[at].features if at in found else math.prod(shape) for at, shape in shapes)


def _image(shape: tuple[int, ...], config: Config) -> Image:
    shorter_end, longer_end = sorted((shape[0], shape[2]))
    if config.image_channels is None and shorter_end >= min(shape[1], longer_end):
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
