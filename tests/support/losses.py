"""Losses that every backend can evaluate, for the solvers."""

import numpy as np

from support import make, to_numpy

START = {"w": np.array([[0.5, -1.0, 0.25], [1.5, 0.75, -0.5]]), "b": np.array([0.25, -0.75, 1.0])}
X, Y = np.split(np.random.default_rng(3).normal(size=(12, 5)), [2], axis=1)
TRPO = {"name": "natural_gradient", "lr": 0.05}
SPECS = {
    "multi_step": {"name": "adam", "lr": 0.05, "multi_step": {"steps": 3, "max_norm": 0.3}},
    "subsample": {"name": "adam", "lr": 0.05, "multi_step": 2, "subsample": 0.5},
    "line_search": {"name": "adam", "lr": 3.0, "line_search": True, "moving_average": True},
    "sam": {"name": "sgd", "lr": 0.01, "momentum": 0.5, "sam": 0.2, "lookahead": {"period": 2}},
    "natural_gradient": TRPO | {"line_search": True, "cg_iterations": 3},
    "lbfgs": {"name": "lbfgs", "max_iter": 2, "history_size": 3, "lr": 0.2},
    "evolutionary": {"name": "evolutionary", "samples": 2, "lr": 0.1},
    "polyak_sgd": {"name": "polyak_sgd"},
}


def library(backend):
    """Its `sum`, and what makes its arrays."""
    if backend == "torch":
        import torch

        return torch.sum, torch.as_tensor
    if backend == "keras":
        import keras

        return keras.ops.sum, keras.ops.convert_to_tensor
    if backend == "jax":
        import jax.numpy as jnp

        return jnp.sum, jnp.asarray
    return np.sum, np.asarray


def powers(backend, weight=0.25):
    """The mean over the rows of |e|^2 + weight sum(e^4), where e = x w + b - y."""
    total, array = library(backend)

    def loss(params, x, y):
        x, y, w, b = map(array, (x, y, params["w"], params["b"]))
        e = x @ w + b - y
        value = total(e * e + weight * e**4) / len(x)
        if backend != "numpy":
            return value
        slope = (2 * e + 4 * weight * e**3) / len(x)
        return value, {"w": x.T @ slope, "b": slope.sum(0)}

    return loss


def update(optimizer, backend, calls=1):
    """The weights after so many calls. The divergence is the outputs' squared distance."""
    for _ in range(calls):
        more = {}
        if optimizer.spec.name == "natural_gradient":
            now = to_numpy(optimizer.params)
            old = X @ now["w"] + now["b"]
            more["divergence"] = lambda params, x, y, old=old: powers(backend, 0)(params, x, old)
        optimizer.minimize(powers(backend), X, Y, **more)
    return to_numpy(optimizer.params)


def solved(backend, spec, calls=4):
    return update(make(backend, spec, START), backend, calls)


def of_one_weight(spec, start, function, slope, calls=1, **more):
    """On NumPy. Return the optimizer, the weight, and the weights that the loss was asked for."""
    optimizer, seen = make("numpy", spec, {"w": start}), []

    def loss(params):
        seen.append(float(params["w"]))
        return function(params["w"]), {"w": slope(params["w"])}

    for _ in range(calls):
        optimizer.minimize(loss, **more)
    return optimizer, float(optimizer.params["w"]), seen


def on_a_parabola(spec, start=1.0, **more):
    return of_one_weight(spec, start, lambda w: w * w, lambda w: 2 * w, **more)
