"""Other libraries' datasets, as the arguments of `Episodes`."""

import os
from collections.abc import Iterable
from typing import Any

from optiframe.transformer.observations import form_of, joined, parts_of

Source = tuple[Iterable[Any], dict[str, Any]]


def minari(dataset: Any) -> Source:
    if isinstance(dataset, str):
        import minari

        dataset = minari.load_dataset(dataset)

    def converted(episode: Any) -> dict[str, Any]:
        parts = [
            part[:-1] for part in parts_of(episode.observations)
        ]  # It keeps the final one too.
        observations = joined(parts, form_of(episode.observations))
        return {
            "observations": observations,
            "actions": episode.actions,
            "rewards": episode.rewards,
        }

    n_actions, dtype = (getattr(dataset.action_space, key, None) for key in ("n", "dtype"))
    is_real = dtype is not None and dtype.kind == "f"
    options = {"n_actions": n_actions, "discrete": False if is_real else None}
    return map(converted, dataset.iterate_episodes()), options


def d3rlpy(dataset: Any) -> Source:
    if isinstance(dataset, (str, os.PathLike)):
        from d3rlpy.dataset import InfiniteBuffer, ReplayBuffer

        with open(dataset, "rb") as file:
            dataset = ReplayBuffer.load(file, InfiniteBuffer())
    if not hasattr(dataset, "dataset_info"):
        raise TypeError(
            f"expected a d3rlpy ReplayBuffer or the path of its dump, got a "
            f"{type(dataset).__name__}; for a list of episodes, use Episodes(episodes)"
        )
    info = dataset.dataset_info
    discrete = info.action_space.name == "DISCRETE"
    return dataset.episodes, {
        "n_actions": info.action_size if discrete else None,
        "discrete": discrete,
    }
