"""How closely the backends agree with the NumPy reference when the state is compact."""

import warnings

import jax.numpy as jnp
import numpy as np
import tensorflow as tf
import torch
from timing import print_table
from workloads import ADAMW

import optiframe

SHAPE, STEPS = (16, 512), 1000
BACKENDS = {
    "torch": (lambda x: torch.nn.Parameter(torch.tensor(x)), torch.tensor),
    "JAX": (jnp.asarray, jnp.asarray),
    "TensorFlow": (tf.Variable, tf.constant),
}
REFERENCE = (np.array, np.array)


def weights_after(state, as_param, as_grad):
    """The weights start at 0, so they are the distance travelled."""
    spec, rng = ADAMW | {"precision": {"state": state}}, np.random.default_rng(0)
    optimizer = optiframe.Optimizer(spec, {"w": as_param(np.zeros(SHAPE, np.float32))})
    for _ in range(STEPS):
        optimizer.step({"w": as_grad(rng.standard_normal(SHAPE, np.float32))})
    found = optimizer.params["w"]
    return np.asarray(found.detach() if isinstance(found, torch.Tensor) else found)


def rows():
    exact = weights_after("float32", *REFERENCE)
    for state in ("bfloat16", "8bit"):
        reference = weights_after(state, *REFERENCE)
        others = [*(weights_after(state, *makers) for makers in BACKENDS.values()), exact]
        gaps = (np.linalg.norm(x - reference) / np.linalg.norm(reference) for x in others)
        yield state, *(f"{gap:.1e}" for gap in gaps)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print_table(["distance from the reference", *BACKENDS, "float32 state"], rows())
