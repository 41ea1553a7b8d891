"""Does the Decision Transformer follow its target? Every backend, with three seeds each.

Data, model and training are those of examples/decision_transformer.py. A seed decides both the
data and the model. Name backends on the command line to run only those.

CartPole: 1,000 steps, greedy. The data follows `action = obs @ w > 0` with 10% random actions: 10
episodes with w = [0.1, 0.5, 10, 2], 60 with [0, -1, 10, 2] and 300 with [0, 0, 1, 0].

Pendulum: 5,000 steps, seed 0. The data is 100 episodes of a swing-up controller whose share of
random torques rises from none to all; its five fifths return -166, -226, -534, -793 and -1061.
"""

import sys
from pathlib import Path
from runpy import run_path

import gymnasium
import numpy as np
from timing import print_table

EXAMPLE = run_path(str(Path(__file__).parents[1] / "examples" / "decision_transformer.py"))
EPISODES = 10


def measure(name: str, backend: str, seeds: list[int], targets: list[int]) -> list[str]:
    task, env, means = EXAMPLE["TASKS"][name], gymnasium.make(name), []
    for seed in seeds:
        model = EXAMPLE["train"](
            task.record(seed), backend, seed, task.n_steps, show_progress=False
        )
        means.append([model.evaluate(env, x, EPISODES, task.sampler).mean() for x in targets])
    return [backend] + [
        f"{column.mean():.0f}" + (f" ({', '.join(f'{x:.0f}' for x in column)})" * (len(seeds) > 1))
        for column in np.transpose(means)
    ]


def main(backends: list[str] | None = None) -> None:
    backends = backends or ["torch", "keras", "jax"]
    for name, seeds, targets in [
        ("CartPole-v1", [0, 1, 2], [40, 500]),
        ("Pendulum-v1", [0], [-1100, -700, -400, -200]),
    ]:
        rows = (measure(name, backend, seeds, targets) for backend in backends)
        print_table([name, *(f"target {target}" for target in targets)], rows)
    fifths = EXAMPLE["record_pendulum"](0).returns.reshape(5, -1).mean(axis=1)
    header = ["Pendulum's data, random torques", *(f"{n}-{n + 20}%" for n in range(0, 100, 20))]
    print_table(header, [["mean return", *(f"{x:.0f}" for x in fifths)]])


if __name__ == "__main__":
    main(sys.argv[1:])
