"""Decision Transformer training on torch beside d3rlpy's: steps per second, and memory.

A step is what `fit` does: sample, scale, forward, backward, clip and AdamW. Both sides have the
same layers and sizes, dropout of 0.1, and scalers for observations and rewards.
"""

import logging
import tracemalloc
from collections.abc import Callable

import d3rlpy
import numpy as np
import structlog
from timing import interleaved, print_table

import optiframe

SMALL = {"context_size": 5, "width": 32, "layers": 1, "heads": 2, "encoder_units": []}
DEFAULT = {"context_size": 20, "width": 256, "layers": 3, "heads": 1, "encoder_units": [256]}
CASES = [
    ("small, discrete", True, SMALL, 8),
    ("small, continuous", False, SMALL, 8),
    ("d3rlpy's default size, continuous", False, DEFAULT, 25),
]


def random_episodes(discrete: bool, count: int = 200, size: int = 4) -> list[dict]:
    rng = np.random.default_rng(0)
    return [
        {
            "observations": rng.normal(size=(steps, size)).astype("f4"),
            "actions": rng.integers(2, size=steps) if discrete else rng.random((steps, 2), "f4"),
            "rewards": rng.random(steps, "f4"),
        }
        for steps in rng.integers(20, 500, count)
    ]


def ours(episodes: list[dict], sizes: dict) -> Callable[[], object]:
    data, model = optiframe.Episodes(episodes), optiframe.DecisionTransformer("torch", **sizes)
    model.build(data, n_steps=100_000)
    return lambda: model._trainer.update(model._trainer.sample(data))


def theirs(episodes: list[dict], discrete: bool, sizes: dict) -> Callable[[], object]:
    recorded = [
        d3rlpy.dataset.Episode(
            e["observations"],
            e["actions"].reshape(len(e["rewards"]), -1),
            e["rewards"][:, None],
            True,
        )
        for e in episodes
    ]
    data = d3rlpy.dataset.create_infinite_replay_buffer(recorded)
    options = {
        "batch_size": 64,
        "context_size": sizes["context_size"],
        "num_layers": sizes["layers"],
        "num_heads": sizes["heads"],
        "encoder_factory": d3rlpy.models.VectorEncoderFactory(
            [*sizes["encoder_units"], sizes["width"]], exclude_last_activation=True
        ),
        "optim_factory": d3rlpy.optimizers.GPTAdamWFactory(weight_decay=0.1, clip_grad_norm=1.0),
        "observation_scaler": d3rlpy.preprocessing.StandardObservationScaler(
            np.zeros(4), np.ones(4)
        ),
        "reward_scaler": d3rlpy.preprocessing.MultiplyRewardScaler(0.01),
        "activation_type": "relu",
        "position_encoding_type": d3rlpy.PositionEncodingType.SIMPLE,
    }
    if discrete:
        config = d3rlpy.algos.DiscreteDecisionTransformerConfig(**options)
    else:
        config = d3rlpy.algos.DecisionTransformerConfig(**options)
    model = config.create("cpu:0")
    model.build_with_dataset(data)
    return lambda: model.update(data.sample_trajectory_batch(64, sizes["context_size"]))


def peak_memory(episodes: list[dict], context_size: int) -> float:
    """NumPy's peak for holding the data, fitting scalers and training, over the data's size."""
    tracemalloc.start()
    ours(episodes, SMALL | {"context_size": context_size, "batch_size": 8})()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / sum(array.nbytes for episode in episodes for array in episode.values())


def main() -> None:
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.WARNING))
    rows = []
    for name, discrete, sizes, seconds in CASES:
        episodes = random_episodes(discrete)
        steps = {"ours": ours(episodes, sizes), "theirs": theirs(episodes, discrete, sizes)}
        times = interleaved(steps, seconds)
        rates = [f"{1 / times[side]:.1f}" for side in steps]
        rows.append([name, *rates, f"{times['theirs'] / times['ours']:.2f}x"])
    print_table(["Decision Transformer, batch 64", "steps/s", "d3rlpy's", "ratio"], rows)
    episodes = random_episodes(False, count=2000, size=64)
    rows = [[size, f"{peak_memory(episodes, size):.2f}x"] for size in (5, 20, 100)]
    print_table(["context", "peak array memory / the data's size"], rows)


if __name__ == "__main__":
    main()
