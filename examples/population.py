"""Population-based training (Jaderberg et al. 2017) of an `Ensemble`, which fits a wave.

Every member starts with a rate that is far too low. After each round, the worst members become
copies of the best, with the rate and the decay disturbed.
"""

import numpy as np
from torch import nn

import optiframe

MEMBERS, REPLACED, ROUNDS = 8, 3, 20


def network() -> nn.Module:
    return nn.Sequential(
        nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
    )


def main(evolve: bool = True, seed: int = 0) -> tuple[float, float]:
    """The best member's error on new points, and the rate that it ends with."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-3, 3, (512, 1))
    population = optiframe.Ensemble(network, MEMBERS, optimizer="adamw", batch_size=64, seed=seed)
    population.set_learning_rate(np.geomspace(3e-5, 3e-4, MEMBERS))

    for _ in range(ROUNDS):
        history = population.fit(x, np.sin(2 * x), n_epochs=4, validation_split=0.25)
        ranking = np.argsort(history.validation_loss[-1])
        losers = ranking[-REPLACED:] if evolve else []
        for winner, loser in zip(ranking, losers, strict=False):
            population.copy_member(winner, loser)
        for key in ("lr", "weight_decay"):
            factors = np.ones(MEMBERS)
            factors[losers] = rng.choice([0.5, 2, 3], len(losers))
            population.hyperparams[key] = population.hyperparams[key] * factors

    best, grid = population.member(ranking[0]), np.linspace(-3, 3, 200)[:, None]
    return float(np.mean((best.predict(grid) - np.sin(2 * grid)) ** 2)), best.hyperparams["lr"]


if __name__ == "__main__":
    for label, evolve in [("fixed settings", False), ("population-based", True)]:
        print("{}: error {:.4f}, rate {:.1e}".format(label, *main(evolve)))
