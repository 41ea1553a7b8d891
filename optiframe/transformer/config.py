"""A Decision Transformer's settings, the shapes that the data adds, and the default optimizer."""

from typing import Any, Literal

from optiframe.base.fields import Beta, Count, Options, Period, Positive
from optiframe.spec import Spec
from optiframe.transformer.observations import Form

DEFAULT_LR = 6e-4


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
    """All that a network is built from: the model's arguments and the data's shapes."""

    observation_shapes: tuple[tuple[Period, ...], ...]
    """One shape for each part of an observation."""
    is_tuple: bool
    discrete: bool
    action_size: Period
    """The number of discrete actions, or the length of a continuous one."""
    observation_keys: tuple[str, ...] = ()
    """Those of a dict, in the order of the shapes."""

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
