"""Record episodes, train a Decision Transformer on them, and plot achieved against target return.

python examples/decision_transformer.py --backend jax
python examples/decision_transformer.py --env Pendulum-v1 --out pendulum.png
"""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import numpy as np

import optiframe

SMALL_MODEL = {"context_size": 5, "width": 32, "layers": 1, "heads": 2, "batch_size": 64}


def play(env: gymnasium.Env, policy: Callable[[np.ndarray], Any], seed: int) -> dict[str, list]:
    episode: dict[str, list] = {"observations": [], "actions": [], "rewards": []}
    observation, _ = env.reset(seed=seed)
    done = False
    while not done:
        action = policy(observation)
        episode["observations"].append(observation)
        episode["actions"].append(action)
        observation, reward, terminated, truncated, _ = env.step(action)
        episode["rewards"].append(reward)
        done = terminated or truncated
    return episode


def record_cartpole(seed: int) -> optiframe.Episodes:
    """A few good episodes, some middling and many poor ones, all with 10% random actions."""
    env, rng = gymnasium.make("CartPole-v1"), np.random.default_rng(seed)

    def linear(w: list[float]) -> Callable[[np.ndarray], int]:
        return lambda obs: int(rng.integers(2) if rng.random() < 0.1 else obs @ w > 0)

    mix = [[0.1, 0.5, 10, 2]] * 10 + [[0, -1, 10, 2]] * 60 + [[0, 0, 1, 0]] * 300
    return optiframe.Episodes(play(env, linear(w), int(rng.integers(2**31))) for w in mix)


def record_pendulum(seed: int) -> optiframe.Episodes:
    """100 episodes of a swing-up controller, with from none to all of its torques random."""
    env, rng = gymnasium.make("Pendulum-v1"), np.random.default_rng(seed)

    def swing_up(cos: float, sin: float, speed: float) -> float:
        if cos > 0.85:
            return -10 * np.arctan2(sin, cos) - 2 * speed
        return speed * (15 * (1 - cos) - speed**2 / 2)  # Pump in the energy that the top needs.

    def noisy(share: float) -> Callable[[np.ndarray], np.ndarray]:
        return lambda obs: (
            rng.uniform(-2, 2, 1) if rng.random() < share else np.clip([swing_up(*obs)], -2, 2)
        )

    shares = np.linspace(0, 1, 100)
    return optiframe.Episodes(play(env, noisy(share), int(rng.integers(2**31))) for share in shares)


class Task(NamedTuple):
    record: Callable[[int], optiframe.Episodes]
    n_steps: int
    sampler: str
    targets: list[int]


TASKS = {
    "CartPole-v1": Task(record_cartpole, 1000, "greedy", [40, 100, 200, 300, 400, 500]),
    "Pendulum-v1": Task(record_pendulum, 5000, "identity", [-1100, -900, -700, -400, -200]),
}


def train(
    data: optiframe.Episodes, backend: str, seed: int, n_steps: int, **options: Any
) -> optiframe.DecisionTransformer:
    model = optiframe.DecisionTransformer(
        backend, lr=1e-3, max_timestep=500, seed=seed, **SMALL_MODEL
    )
    model.fit(data, n_steps, **options)
    return model


def plot(data: optiframe.Episodes, achieved: dict[int, np.ndarray], title: str, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    curve, recorded = figure.subplots(1, 2, sharey=True, width_ratios=[4, 1])
    targets, returns = list(achieved), np.array(list(achieved.values()))
    curve.plot(targets, targets, "--", color="gray", label="target")
    curve.plot(targets, returns.mean(axis=1), "o-", label="mean")
    curve.fill_between(targets, returns.min(axis=1), returns.max(axis=1), alpha=0.2, label="range")
    curve.set(xlabel="target return", ylabel="achieved return", title=title)
    curve.legend()
    recorded.hist(data.returns, bins=25, orientation="horizontal", color="gray")
    recorded.set(xlabel="episodes", title="the data")
    figure.savefig(path)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", choices=["torch", "keras", "jax"], default="torch")
    parser.add_argument("--env", choices=list(TASKS), default="CartPole-v1")
    parser.add_argument("--steps", type=int, help="default: 1000 for CartPole, 5000 for Pendulum")
    parser.add_argument("--episodes", type=int, default=10, help="rollouts for each target")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", default="returns.png", help="where the plot goes")
    args = parser.parse_args(argv)

    task, env = TASKS[args.env], gymnasium.make(args.env)
    data = task.record(args.seed)
    print(data)
    model = train(data, args.backend, args.seed, args.steps or task.n_steps)
    achieved = {}
    for target in task.targets:
        achieved[target] = model.evaluate(env, target, args.episodes, task.sampler)
        print(f"target {target:5}: achieved {achieved[target].mean():7.1f}")
    plot(data, achieved, f"{args.env} on {args.backend}", args.out)
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
