"""Windows of consecutive steps, as the model trains on them and predicts from them.

An observation is one array, a tuple of arrays or a dict of them. These arrays are its parts.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from optiframe.transformer.config import Config, Form

Observations = np.ndarray | tuple[np.ndarray, ...] | dict[str, np.ndarray]


def form_of(observations: Any) -> Form:
    if isinstance(observations, Mapping):
        return tuple(_by_key(observations))
    return isinstance(observations, tuple)


def parts_of(observations: Any) -> tuple[Any, ...]:
    if isinstance(observations, Mapping):
        return tuple(_by_key(observations).values())
    return observations if isinstance(observations, tuple) else (observations,)


def parts_in(form: Form, observations: Any, what: str) -> tuple[Any, ...]:
    """The parts of observations that must be a dict with the keys of `form`, if it has keys."""
    keys, found = (list(x) if isinstance(x, tuple) else None for x in (form, form_of(observations)))
    if keys != found:
        got, expected = (f"the keys {x}" if x is not None else "no dict" for x in (found, keys))
        raise ValueError(f"{what}: got {got}, but the data has {expected}")
    return parts_of(observations)


def joined(parts: Sequence[Any], form: Form) -> Any:
    if isinstance(form, tuple):
        return dict(zip(form, parts, strict=True))
    return tuple(parts) if form else parts[0]


def _by_key(observations: Mapping[Any, Any], path: str = "") -> dict[str, Any]:
    """The parts by their sorted keys. The keys of nested dicts are joined by `/`."""
    flat: dict[str, Any] = {}
    for key, part in observations.items():
        name = f"{path}{key}"
        flat |= _by_key(part, f"{name}/") if isinstance(part, Mapping) else {name: part}
    return dict(sorted(flat.items()))


class Batch(NamedTuple):
    """Windows of consecutive steps, as `DecisionTransformer.update` and `predict` take them.

    `Episodes.sample` and `Episodes.windows` make batches, and you may also make one from your own
    arrays. Every array starts with the axes (windows, steps), and is in the environment's units.

    Attributes:
        observations: The observation at each step, as an array, or as a tuple or dict of arrays.
        actions: The action at each step, which is an integer or a vector of floats.
        returns_to_go: The undiscounted sum of the rewards from each step to the end of its episode,
            including the step's own reward.
        timesteps: Each step's place in its episode, counted from 1.
        masks: True at the real steps, and false at the padding. The values that the other arrays
            hold at the padding are never read.
    """

    observations: Observations
    actions: np.ndarray
    returns_to_go: np.ndarray
    timesteps: np.ndarray
    masks: np.ndarray


def mapped(function: Callable[[Any], Any], batch: Batch) -> Batch:
    """`function` applied to every array."""
    parts = [function(part) for part in parts_of(batch.observations)]
    return Batch(joined(parts, form_of(batch.observations)), *map(function, batch[1:]))


def without_padding(batch: Batch) -> Batch:
    """Set the padding to zero, in place."""
    padding = ~batch.masks
    for array in (*parts_of(batch.observations), *batch[1:4]):
        array[padding] = 0
    return batch


def numbers(value: Any, what: str, hint: str = "") -> np.ndarray:
    """`value` as an array of real numbers."""
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"{what}: ragged, since its rows differ in shape.{hint}") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{what}: expected an array of numbers, got {value!r:.60}.{hint}")
    return array


def require_finite(array: np.ndarray, what: str) -> None:
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        index = np.argwhere(~np.isfinite(array))[0].tolist()
        raise ValueError(f"{what}: holds {array[tuple(index)]} at index {index}")


def checked(batch: Batch, config: Config) -> Batch:
    """A copy of a user's batch that is known to fit the model, left-padded to the context."""
    if not isinstance(batch, Batch):
        raise TypeError(f"expected an optiframe.transformer.Batch, got a {type(batch).__name__}")
    masks = numbers(batch.masks, "masks")
    if masks.ndim != 2 or not 1 <= masks.shape[1] <= config.context_size:
        raise ValueError(
            f"masks: got shape {masks.shape}, expected (windows, steps) with at most "
            f"context_size ({config.context_size}) steps"
        )
    if not (masks.any() and np.isin(masks, (0, 1)).all()):
        raise ValueError("masks: expected only 0 and 1, with at least one real step")
    masks = masks.astype(bool)
    parts = parts_in(config.form, batch.observations, "observations")
    if len(parts) != len(config.observation_shapes):
        expected = len(config.observation_shapes)
        raise ValueError(f"observations: got {len(parts)} arrays, expected {expected}")

    def real_steps(value: Any, what: str, shape: tuple[int, ...] = ()) -> np.ndarray:
        array = numbers(value, what).copy()
        if array.shape != masks.shape + shape:
            raise ValueError(f"{what}: got shape {array.shape}, expected {masks.shape + shape}")
        array[~masks] = 0
        require_finite(array, what)
        return array

    pairs = zip(parts, config.observation_shapes, strict=True)
    batch = Batch(
        joined([real_steps(x, "observations", shape) for x, shape in pairs], config.form),
        real_steps(batch.actions, "actions", config.action_shape),
        real_steps(batch.returns_to_go, "returns_to_go"),
        real_steps(batch.timesteps, "timesteps"),
        masks,
    )
    require_indices(batch.timesteps[masks], "timesteps", 1, config.max_timestep)
    if config.discrete:
        require_indices(batch.actions, "actions", 0, config.action_size - 1)
    missing = config.context_size - masks.shape[1]
    return mapped(lambda x: np.pad(x, [(0, 0), (missing, 0)] + [(0, 0)] * (x.ndim - 2)), batch)


def require_indices(array: np.ndarray, what: str, low: int, high: int) -> None:
    wrong = array[(array < low) | (array > high) | (array % 1 != 0)]
    if wrong.size:
        raise ValueError(f"{what}: got {wrong[0]}, expected whole numbers from {low} to {high}")
