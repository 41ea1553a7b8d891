"""Scalers from the environment's units to the network's, and back."""

import functools
from typing import NamedTuple

import numpy as np

from optiframe.transformer.batch import Batch, joined, parts_of, without_padding
from optiframe.transformer.config import Config
from optiframe.transformer.episodes import Episodes

_CHUNK = 2**20  # Numbers at a time, so that fitting never holds a float64 copy of the data.


class Scaler:
    """(x - center) / spread. A feature that never varied has spread 0 and is read as 0."""

    def __init__(self, center: np.ndarray, spread: np.ndarray) -> None:
        self.center, self.spread = np.asarray(center, float), np.asarray(spread, float)

    @functools.cached_property
    def factor(self) -> np.ndarray:
        varies = self.spread > 0
        return varies / np.where(varies, self.spread, 1.0)

    @classmethod
    def fitted(cls, kind: str | None, values: np.ndarray) -> "Scaler":
        shape = values.shape[1:]
        if kind in (None, "pixel"):
            return cls(np.zeros(shape), np.full(shape, 255.0 if kind else 1.0))
        low, high = values.min(axis=0).astype(float), values.max(axis=0).astype(float)
        if kind == "min_max":
            return cls((high + low) / 2, (high - low) / 2)
        mean = values.mean(axis=0, dtype=float)
        chunks = np.array_split(values, values.size // _CHUNK + 1)
        squares = sum(np.square(chunk.astype(float) - mean).sum(axis=0) for chunk in chunks)
        return cls(mean, np.sqrt(squares / len(values)) * (high > low))

    def scale(self, x: np.ndarray) -> np.ndarray:
        return (x - self.center) * self.factor

    def unscale(self, x: np.ndarray) -> np.ndarray:
        return self.center + self.spread * x


class Scalers(NamedTuple):
    observations: tuple[Scaler, ...]
    actions: Scaler | None
    reward_scale: float
    """Rewards are only multiplied, since no other map commutes with the sums in returns-to-go."""

    @classmethod
    def fitted(cls, config: Config, data: Episodes) -> "Scalers":
        parts, kinds = parts_of(data.observations), config.observation_scaler
        if len(kinds) not in (1, len(parts)):
            raise ValueError(
                f"observation_scaler: got {len(kinds)} scalers for observations of "
                f"{len(parts)} parts"
            )
        kinds = kinds * (len(parts) // len(kinds))
        return cls(
            tuple(map(Scaler.fitted, kinds, parts)),
            None if data.discrete else Scaler.fitted(config.action_scaler, data.actions),
            config.reward_scale or 1 / (float(np.sqrt(np.mean(data.returns_to_go**2))) or 1.0),
        )

    def inputs(self, batch: Batch, config: Config) -> Batch:
        """What the network reads: scaled, in its dtypes, with zeros in the padding."""
        pairs = zip(self.observations, parts_of(batch.observations), strict=True)
        parts = [scaler.scale(part).astype(config.dtype) for scaler, part in pairs]
        if self.actions is None:
            actions = batch.actions.astype(np.int32)
        else:
            actions = self.actions.scale(batch.actions).astype(config.dtype)
        returns = (batch.returns_to_go * self.reward_scale).astype(config.dtype)
        timesteps = batch.timesteps.astype(np.int32)
        return without_padding(
            Batch(joined(parts, config.form), actions, returns, timesteps, batch.masks)
        )
