"""How far the stock optimizers of torch, Keras 3 and optax end from each other.

Each runs 50 updates in float64 on the same gradients, whose sizes span 1e-6 to 1. A figure is the
distance from torch's result as a share of the distance that torch travelled. Prints the table of
docs/porting.md.
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import jax
import keras
import numpy as np
import optax
import torch

import optiframe

LR, B1, B2, EPS = 2.0**-7, 0.875, 1 - 2.0**-10, 2.0**-20  # Exact in float32, as Keras needs.
MOMENTS = (
    {"betas": (B1, B2), "eps": EPS},
    {"beta_1": B1, "beta_2": B2, "epsilon": EPS},
    {"b1": B1, "b2": B2, "eps": EPS},
)
START = {"initial_accumulator_value": 0.0}
# For each algorithm: its names and equal hyperparameters in torch, Keras and optax.
ALGORITHMS = {
    ("SGD", "SGD", "sgd"): [{"momentum": B1}] * 3,
    ("Adam", "Adam", "adam"): MOMENTS,
    ("AdamW", "AdamW", "adamw"): [keys | {"weight_decay": 2.0**-4} for keys in MOMENTS],
    ("Adamax", "Adamax", "adamax"): MOMENTS,
    ("NAdam", "Nadam", "nadam"): MOMENTS,
    ("Adadelta", "Adadelta", "adadelta"): [{"rho": B1, e: EPS} for e in ("eps", "epsilon", "eps")],
    ("Adagrad", "Adagrad", "adagrad"): [START | {e: EPS} for e in ("eps", "epsilon", "eps")],
    ("RMSprop", "RMSprop", "rmsprop"): [
        {"alpha": B1, "eps": EPS},
        {"rho": B1, "epsilon": EPS},
        {"decay": B1, "eps": EPS},
    ],
}

_random = np.random.default_rng(0)
WEIGHTS = _random.normal(size=64)
GRADIENTS = _random.normal(0.3, 1, (50, 64)) * np.logspace(-6, 0, 64)


def on_torch(name, keywords):
    weights = torch.tensor(WEIGHTS, requires_grad=True)
    optimizer = getattr(torch.optim, name)([weights], **keywords)
    for gradient in GRADIENTS:
        weights.grad = torch.tensor(gradient)
        optimizer.step()
    return weights.detach().numpy()


def on_keras(name, keywords):
    weights, optimizer = keras.Variable(WEIGHTS), getattr(keras.optimizers, name)(**keywords)
    for gradient in GRADIENTS:
        optimizer.apply([keras.ops.array(gradient, "float64")], [weights])
    return weights.numpy()


def on_optax(name, keywords):
    weights, tx = WEIGHTS, getattr(optax, name)(**keywords)
    state = tx.init(weights)
    for gradient in GRADIENTS:
        updates, state = tx.update(gradient, state, weights)
        weights = optax.apply_updates(weights, updates)
    return np.asarray(weights)


def on_optiframe(dialect, name, keywords):
    optimizer = optiframe.Optimizer({"dialect": dialect, "name": name, **keywords}, {"w": WEIGHTS})
    for gradient in GRADIENTS:
        optimizer.step({"w": gradient})
    return optimizer.params["w"]


def distance(result, reference):
    return np.linalg.norm(result - reference) / np.linalg.norm(reference - WEIGHTS)


def shown(share):
    return "same" if share < 1e-10 else f"{float(f'{100 * share:.2g}'):g}%"


def main():
    jax.config.update("jax_enable_x64", True)
    torch.set_default_dtype(torch.float64)
    keras.backend.set_floatx("float64")
    libraries = {"torch": on_torch, "keras": on_keras, "optax": on_optax}
    print("| | Keras, equal settings | optax, equal settings | Keras, defaults | optax, defaults |")
    print("|---|---|---|---|---|")
    worst = 0.0
    for names, equal in ALGORITHMS.items():
        cells = []
        for settings in (equal, [{}] * 3):
            results = []
            for (dialect, run), name, keys in zip(libraries.items(), names, settings, strict=True):
                keywords = {"lr" if dialect == "torch" else "learning_rate": LR, **keys}
                results.append(run(name, keywords))
                worst = max(worst, distance(on_optiframe(dialect, name, keywords), results[-1]))
            cells += [shown(distance(result, results[0])) for result in results[1:]]
        print(f"| {names[0]} | {' | '.join(cells)} |")
    print(f"\nEach dialect against its own library, at worst: {worst:.0e}")


if __name__ == "__main__":
    main()
