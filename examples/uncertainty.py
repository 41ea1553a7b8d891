"""An ensemble's uncertainty about the diabetes data of Efron et al. (2004), in uncertainty.png.

Each member trains on its own bootstrap sample and stops on its own.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_diabetes
from torch import nn

import optiframe

features, progression = load_diabetes(return_X_y=True, scaled=False)
bmi = features[:, 2:3]
x, y = (bmi - 26) / 4, progression[:, None] / 100

ensemble = optiframe.Ensemble(
    lambda: nn.Sequential(nn.Linear(1, 32), nn.ReLU(), nn.Linear(32, 1)),
    n_models=10,
    optimizer={"name": "adam", "lr": 1e-2},
    batch_size=64,
    bootstrap=True,
    prediction="mean",
    seed=0,
)
history = ensemble.fit(x, y, validation_split=0.2, patience=10, restore_best=True)
print("epochs per member:", history.n_epochs)

grid = np.linspace(10, 55, 91)
inputs = (grid[:, None] - 26) / 4
mean = 100 * ensemble.predict(inputs)[:, 0]
spread = 100 * ensemble.predict(inputs, prediction="std")[:, 0]
assert spread[grid == 55] > 2 * spread[grid == 26]  # They disagree where there are no data.

plt.scatter(bmi, progression, s=6, color="gray", label="patients")
plt.plot(grid, mean, label="ensemble mean")
plt.fill_between(grid, mean - 2 * spread, mean + 2 * spread, alpha=0.3, label="± 2 std of members")
plt.xlabel("body mass index")
plt.ylabel("progression after one year")
plt.legend()
plt.savefig("uncertainty.png")
