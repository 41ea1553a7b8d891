"""The network and data of the parity check, and its NumPy form with gradients by hand.

The network is hidden (dense, 64 to 32), norm (layer norm), tanh, head (dense, 32 to 10), under
cross-entropy. `digits.npz` is the test part of "Optical Recognition of Handwritten Digits" by
E. Alpaydin and C. Kaynak (UCI Machine Learning Repository, CC BY 4.0), as scikit-learn ships it.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

PIXELS, WIDTH, CLASSES, BATCH = 64, 32, 10, 64
NORM_EPS = 2.0**-10  # Exact in float32, to which some frameworks round it.
Weights = Mapping[str, np.ndarray]


def initial_weights(seed: int) -> Weights:
    """Random weights that are exact in float32. Kernels are (inputs, outputs)."""
    rng = np.random.default_rng(seed)
    weights = {
        "hidden/kernel": rng.normal(0, PIXELS**-0.5, (PIXELS, WIDTH)),
        "hidden/bias": rng.normal(0, 0.1, WIDTH),
        "norm/scale": rng.normal(1, 0.1, WIDTH),
        "norm/bias": rng.normal(0, 0.1, WIDTH),
        "head/kernel": rng.normal(0, WIDTH**-0.5, (WIDTH, CLASSES)),
        "head/bias": rng.normal(0, 0.1, CLASSES),
    }
    return {name: x.astype(np.float32).astype(np.float64) for name, x in weights.items()}


def batches(steps: int, seed: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields images and their one-hot labels."""
    with np.load(Path(__file__).with_name("digits.npz")) as digits:
        images, labels = digits["images"] / 16, np.eye(CLASSES)[digits["labels"]]
    rng = np.random.default_rng(seed)
    for _ in range(steps):
        rows = rng.choice(len(images), BATCH, replace=False)
        yield images[rows], labels[rows]


@contextlib.contextmanager
def network(weights: Weights, dtype: str) -> Iterator[tuple[Any, Callable[..., Any]]]:
    """The parameters and `loss_fn(params, x, y)`. Each backend's `parity` module has its own."""
    yield weights, loss_and_gradients


def _forward(w: Weights, x: np.ndarray) -> tuple[np.ndarray, ...]:
    hidden = x @ w["hidden/kernel"] + w["hidden/bias"]
    spread = np.sqrt(hidden.var(1, keepdims=True) + NORM_EPS)
    normal = (hidden - hidden.mean(1, keepdims=True)) / spread
    active = np.tanh(normal * w["norm/scale"] + w["norm/bias"])
    logits = active @ w["head/kernel"] + w["head/bias"]
    return spread, normal, active, logits - np.logaddexp.reduce(logits, 1, keepdims=True)


def predictions(w: Weights, x: np.ndarray) -> np.ndarray:
    return np.exp(_forward(w, x)[-1])


def loss_and_gradients(w: Weights, x: np.ndarray, y: np.ndarray) -> tuple[float, Weights]:
    spread, normal, active, log_p = _forward(w, x)
    d_logits = (np.exp(log_p) - y) / len(x)
    d_scaled = d_logits @ w["head/kernel"].T * (1 - active**2)
    d_normal = d_scaled * w["norm/scale"]
    along = normal * (d_normal * normal).mean(1, keepdims=True)
    d_hidden = (d_normal - d_normal.mean(1, keepdims=True) - along) / spread
    return -(y * log_p).sum() / len(x), {
        "hidden/kernel": x.T @ d_hidden,
        "hidden/bias": d_hidden.sum(0),
        "norm/scale": (d_scaled * normal).sum(0),
        "norm/bias": d_scaled.sum(0),
        "head/kernel": active.T @ d_logits,
        "head/bias": d_logits.sum(0),
    }
