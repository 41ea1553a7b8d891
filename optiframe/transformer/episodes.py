"""Recorded episodes, held once end to end, and windows sampled from them."""

import functools
import hashlib
import itertools
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from optiframe.base.fields import Period, read
from optiframe.errors import OptiframeWarning
from optiframe.transformer.batch import (
    Batch,
    Observations,
    form_of,
    joined,
    numbers,
    parts_in,
    parts_of,
    require_finite,
    require_indices,
    without_padding,
)

_KEYS = ("observations", "actions", "rewards")
_TUPLE_HINT = " Give tuple observations as a tuple with one array for each part."


class Episodes:
    """Recorded episodes for a `DecisionTransformer` to learn from.

    The arrays are copied. `len(data)` is the number of episodes.

    Args:
        episodes: The episodes. Each is a dict of `observations`, `actions` and `rewards`, with one
            row for each step, so leave out the observation that follows the last action. An object
            with those three attributes, such as d3rlpy's episode, works too. The observations are
            an array, a tuple or dict of arrays, or a list with a dict for each step. An action is
            one integer, or a vector of floats.
        n_actions: The number of discrete actions. None is the largest action in the data plus 1, so
            give the number if the data lacks the last action.
        discrete: Whether the actions are discrete. With None, integers are discrete, and floats are
            continuous unless each action is one whole number >= 0. Such floats are read as
            discrete, with a warning unless `n_actions` is given.

    Attributes:
        returns: An array with each episode's return, which is the undiscounted sum of its rewards.

    Raises:
        ValueError: There are no episodes, an episode lacks a key, its arrays differ in length, a
            value is NaN or infinite, or the episodes differ in shape. It is also raised if the
            actions contradict `n_actions` or `discrete`.
        TypeError: `episodes` is a single dict, or an episode is not a dict. For flat arrays, use
            `from_arrays`.

    Examples:
        >>> import optiframe
        >>> long = {"observations": [[0.0], [1.0]], "actions": [0, 1], "rewards": [1, 2]}
        >>> short = {"observations": [[0.5]], "actions": [1], "rewards": [5]}
        >>> data = optiframe.Episodes([long, short])
        >>> len(data), data.returns
        (2, array([3., 5.]))
    """

    def __init__(
        self, episodes: Iterable[Any], *, n_actions: int | None = None, discrete: bool | None = None
    ) -> None:
        if isinstance(episodes, Mapping):
            raise TypeError("expected a list of episodes; for flat arrays use Episodes.from_arrays")
        columns = [_columns(episode, f"episode {i}") for i, episode in enumerate(episodes)]
        if not columns:
            raise ValueError("there are no episodes")
        layouts = [_layout(observations, actions) for observations, actions, _ in columns]
        for index, layout in enumerate(layouts):
            if layout != layouts[0]:
                raise ValueError(f"episode {index} has {layout}, but episode 0 has {layouts[0]}")
        observations, actions, rewards = zip(*columns, strict=True)
        parts = [np.concatenate(part) for part in zip(*map(parts_of, observations), strict=True)]
        self.observations = joined(parts, form_of(observations[0]))
        discrete = read(discrete, bool | None, "discrete")
        self.actions = _as_meant(np.concatenate(actions), discrete, n_actions)
        self.lengths = np.array([len(x) for x in rewards])
        self.returns_to_go = np.concatenate(
            [np.cumsum(x[::-1], dtype=float)[::-1] for x in rewards]
        )
        self.timesteps = np.concatenate([np.arange(1, n + 1, dtype=np.int32) for n in self.lengths])
        self.returns = self.returns_to_go[self.timesteps == 1]
        self.discrete = self.actions.dtype.kind != "f"
        self.action_size = self._action_size(read(n_actions, Period | None, "n_actions"))
        for array in self._arrays():
            array.flags.writeable = False

    @classmethod
    def from_arrays(
        cls,
        observations: Any,
        actions: Any,
        rewards: Any,
        terminals: Any,
        timeouts: Any = None,
        *,
        n_actions: int | None = None,
        discrete: bool | None = None,
    ) -> "Episodes":
        """Split flat arrays of steps into episodes.

        An episode ends after each terminal or timeout. Any steps after the last one form an episode
        too.

        Args:
            observations: An array with one row for each step, or a tuple or dict of such arrays.
            actions: One integer, or one vector of floats, for each step.
            rewards: One number for each step.
            terminals: A flag for each step, which is true if the episode terminated there.
            timeouts: A flag for each step, which is true if the episode was cut off there. None
                means that no episode was cut off.
            n_actions: The number of discrete actions, as in `Episodes`.
            discrete: Whether the actions are discrete, as in `Episodes`.

        Returns:
            The episodes.

        Raises:
            ValueError: The arrays differ in length, a value is NaN or infinite, or a flag is
                neither 0 nor 1.

        Examples:
            >>> import optiframe
            >>> observations, actions, rewards = [[0.0], [1.0], [0.5]], [0, 1, 1], [1, 2, 5]
            >>> optiframe.Episodes.from_arrays(observations, actions, rewards, terminals=[0, 1, 1])
            <Episodes: 2 episodes, 3 steps, returns 3 to 5>
        """
        episode = dict(zip(_KEYS, (observations, actions, rewards), strict=True))
        observations, actions, rewards = _columns(episode, "the arrays")
        ends = _flags(terminals, "terminals", len(rewards))
        if timeouts is not None:
            ends |= _flags(timeouts, "timeouts", len(rewards))
        bounds = [0, *(np.flatnonzero(ends[:-1]) + 1), len(rewards)]
        form = form_of(observations)
        episodes = (
            {
                "observations": joined([x[rows] for x in parts_of(observations)], form),
                "actions": actions[rows],
                "rewards": rewards[rows],
            }
            for rows in itertools.starmap(slice, itertools.pairwise(bounds))
        )
        return cls(episodes, n_actions=n_actions, discrete=discrete)

    @classmethod
    def from_minari(cls, dataset: Any) -> "Episodes":
        """Read the episodes of a Minari dataset.

        The dataset's action space says whether the actions are discrete, and how many there are.
        The observation that follows each episode's last action is left out.

        Args:
            dataset: A `minari.MinariDataset`, or the id of a dataset that is stored locally.

        Returns:
            The episodes.

        Raises:
            ImportError: `dataset` is an id, and `minari` is not installed.
        """
        if isinstance(dataset, str):
            import minari

            dataset = minari.load_dataset(dataset)
        n_actions, dtype = (getattr(dataset.action_space, key, None) for key in ("n", "dtype"))
        is_real = dtype is not None and dtype.kind == "f"
        episodes = map(_from_minari, dataset.iterate_episodes())
        return cls(episodes, n_actions=n_actions, discrete=False if is_real else None)

    @classmethod
    def from_d3rlpy(cls, dataset: Any) -> "Episodes":
        """Read the episodes of a d3rlpy replay buffer.

        The buffer says whether the actions are discrete, and how many there are.

        Args:
            dataset: A d3rlpy `ReplayBuffer` or `MDPDataset`, or the path of a file that its `dump`
                wrote.

        Returns:
            The episodes.

        Raises:
            TypeError: `dataset` is neither a buffer nor a path. Pass a list of d3rlpy's episodes to
                `Episodes` instead.
            ImportError: `dataset` is a path, and `d3rlpy` is not installed.
        """
        if isinstance(dataset, (str, os.PathLike)):
            from d3rlpy.dataset import InfiniteBuffer, ReplayBuffer

            with open(dataset, "rb") as file:
                dataset = ReplayBuffer.load(file, InfiniteBuffer())
        if not hasattr(dataset, "dataset_info"):
            raise TypeError(
                f"expected a d3rlpy ReplayBuffer or the path of its dump, got a "
                f"{type(dataset).__name__}; for a list of episodes, use Episodes(episodes)"
            )
        discrete = dataset.dataset_info.action_space.name == "DISCRETE"
        n_actions = dataset.dataset_info.action_size if discrete else None
        return cls(dataset.episodes, n_actions=n_actions, discrete=discrete)

    def __len__(self) -> int:
        return len(self.lengths)

    def __repr__(self) -> str:
        return (
            f"<Episodes: {len(self)} episodes, {len(self.actions)} steps, "
            f"returns {self.returns.min():g} to {self.returns.max():g}>"
        )

    def sample(
        self, batch_size: int, context_size: int, seed: int | np.random.Generator | None = None
    ) -> Batch:
        """Draw a random batch of windows, each of which is a run of steps from one episode.

        Each window ends at a step that is drawn uniformly from all steps of all episodes.

        Args:
            batch_size: The number of windows.
            context_size: The number of steps in each window.
            seed: A seed or a NumPy generator. The same seed gives the same batch, so pass one
                generator to all the calls of a loop. None draws a different batch each time.

        Returns:
            The windows. A window that reaches back past its episode's start is padded with zeros on
            the left.

        Raises:
            ValueError: `context_size` is below 1.
        """
        ends = np.random.default_rng(seed).integers(len(self.actions), size=batch_size)
        return self.windows(ends, context_size)

    def windows(self, ends: Any, context_size: int) -> Batch:
        """Return the windows that end at the given steps.

        Args:
            ends: A list or array with the index of each window's last step. The indices count from
                0 through all the episodes, in their order.
            context_size: The number of steps in each window.

        Returns:
            The windows. A window that reaches back past its episode's start is padded with zeros on
            the left.

        Raises:
            ValueError: `context_size` is below 1.
            IndexError: An index is beyond the last step.

        Examples:
            >>> import optiframe
            >>> episode = {"observations": [[0.0], [1.0]], "actions": [0, 1], "rewards": [1, 2]}
            >>> batch = optiframe.Episodes([episode]).windows([1], context_size=3)
            >>> batch.masks.tolist(), batch.timesteps.tolist(), batch.returns_to_go.tolist()
            ([[False, True, True]], [[0, 1, 2]], [[0.0, 3.0, 2.0]])
        """
        if context_size < 1:
            raise ValueError(f"context_size: got {context_size!r}, expected a whole number >= 1")
        ends, offsets = np.asarray(ends)[:, None], np.arange(1 - context_size, 1)
        timesteps = self.timesteps[ends] + offsets
        masks = timesteps > 0
        rows = ends + offsets * masks
        parts = [part.take(rows, axis=0) for part in parts_of(self.observations)]
        observations = joined(parts, form_of(self.observations))
        actions, returns = self.actions.take(rows, axis=0), self.returns_to_go.take(rows)
        return without_padding(Batch(observations, actions, returns, timesteps, masks))

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash by which a resumed run checks that it has the data that it started with."""
        digest = hashlib.sha256()
        for array in self._arrays():
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    def _arrays(self) -> list[np.ndarray]:
        return [*parts_of(self.observations), self.actions, self.returns_to_go, self.timesteps]

    def _action_size(self, n_actions: int | None) -> int:
        if not self.discrete:
            if n_actions is not None:
                raise ValueError("n_actions is for discrete actions, but these are continuous")
            return self.actions.shape[1]
        n_actions = n_actions or max(int(self.actions.max()), 0) + 1
        require_indices(self.actions, "actions", 0, n_actions - 1)
        return n_actions


def _from_minari(episode: Any) -> dict[str, Any]:
    """A Minari episode as a dict, without the observation that follows its last action."""
    parts = [part[:-1] for part in parts_of(episode.observations)]
    observations = joined(parts, form_of(episode.observations))
    return {"observations": observations, "actions": episode.actions, "rewards": episode.rewards}


def _columns(episode: Any, where: str) -> tuple[Observations, np.ndarray, np.ndarray]:
    """One episode's observations, actions and rewards, checked."""
    if not isinstance(episode, Mapping) and all(hasattr(episode, key) for key in _KEYS):
        episode = {key: getattr(episode, key) for key in _KEYS}
        if isinstance(episode["observations"], list):  # d3rlpy's lists are always of parts.
            episode["observations"] = tuple(episode["observations"])
    if not isinstance(episode, Mapping):
        raise TypeError(f"{where} is a {type(episode).__name__}, expected a dict of {_KEYS}")
    if missing := [key for key in _KEYS if key not in episode]:
        raise ValueError(f"{where} lacks {missing}; it has {list(episode)}")
    actions, rewards = (numbers(episode[key], f"{where}, {key}") for key in _KEYS[1:])
    given = episode["observations"]
    given = tuple(given) if _lists_parts(given, rewards.shape[:1]) else _stacked_dicts(given, where)
    parts = [numbers(x, f"{where}, observations", _TUPLE_HINT) for x in parts_of(given)]
    if rewards.shape[1:] == (1,):
        rewards = rewards[:, 0]
    if rewards.ndim != 1:
        raise ValueError(f"{where}, rewards: got shape {rewards.shape}, expected (steps,)")
    named = [*(("observations", part) for part in parts), ("actions", actions)]
    if not (parts and rewards.size):
        raise ValueError(f"{where} is empty")
    for name, array in [*named, ("rewards", rewards)]:
        if array.shape[:1] != rewards.shape or not array.size:
            final = name == "observations" and array.shape[:1] == (len(rewards) + 1,)
            hint = _TUPLE_HINT if isinstance(given, tuple) else ""
            raise ValueError(
                f"{where} is ragged: it has {len(rewards)} rewards, but {name} of shape "
                f"{array.shape}." + (" Leave out the final observation." if final else hint)
            )
        require_finite(array, f"{where}, {name}")
    return joined(parts, form_of(given)), _actions(actions, where), rewards


def _stacked_dicts(observations: Any, where: str) -> Any:
    """Turn a list with a dict for each step into one dict of columns. Leave other forms alone."""
    if not (isinstance(observations, (list, tuple)) and observations):
        return observations
    if not isinstance(observations[0], Mapping):
        return observations
    form = form_of(observations[0])
    steps = (parts_in(form, x, f"{where}, observation {i}") for i, x in enumerate(observations))
    return joined([*map(list, zip(*steps, strict=True))], form)


def _lists_parts(observations: Any, steps: tuple[int, ...]) -> bool:
    """Whether a list has an array for each part, as in d3rlpy, and cannot be one for each step."""
    if not isinstance(observations, list):
        return False
    shapes = {getattr(item, "shape", ()) for item in observations}
    could_be_rows = len(shapes) == 1 and (len(observations),) == steps
    return {shape[:1] for shape in shapes} == {steps} and not could_be_rows


def _as_meant(actions: np.ndarray, discrete: bool | None, n_actions: int | None) -> np.ndarray:
    """All episodes' actions, with the dtype of their kind: d3rlpy stores indices as floats."""
    if actions.dtype.kind != "f":
        return actions[:, None].astype(np.float32) if discrete is False else actions
    indices = actions.shape[1] == 1 and np.all((actions % 1 == 0) & (actions >= 0))
    if discrete and not indices:
        raise ValueError("discrete: these actions are not one whole number from 0 for each step")
    if discrete is False or not indices:
        return actions
    if discrete is None and n_actions is None:
        warnings.warn(
            "actions: these floats are all whole numbers, so they are read as discrete. Pass "
            "discrete=True to confirm that, or discrete=False.",
            OptiframeWarning,
            stacklevel=3,
        )
    return actions[:, 0].astype(np.int64)


def _actions(actions: np.ndarray, where: str) -> np.ndarray:
    """Discrete actions as (steps,) and continuous ones as (steps, size)."""
    if actions.dtype.kind == "f" and actions.ndim <= 2:
        return actions.reshape(len(actions), -1)
    if actions.dtype.kind != "f" and actions.size == len(actions):
        return actions.reshape(-1).astype(np.int64)
    raise ValueError(
        f"{where}, actions: got {actions.dtype} of shape {actions.shape}, expected one integer "
        "per step (discrete) or one vector of floats per step (continuous)"
    )


def _layout(observations: Observations, actions: np.ndarray) -> str:
    shapes = [part.shape[1:] for part in parts_of(observations)]
    shown = shapes if isinstance(observations, tuple) else joined(shapes, form_of(observations))
    kind = f"actions of {actions.shape[1]} floats" if actions.ndim == 2 else "discrete actions"
    return f"observations of shape {shown} and {kind}"


def _flags(value: Any, what: str, steps: int) -> np.ndarray:
    flags = numbers(value, what).reshape(-1)
    if len(flags) != steps or not np.isin(flags, (0, 1)).all():
        raise ValueError(f"{what}: expected {steps} flags of 0 or 1, one for each step")
    return flags.astype(bool)
