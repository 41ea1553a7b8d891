"""Helpers for writing one test that runs on every backend."""

import contextlib
import importlib
import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np

import optiframe
from optiframe.rules import RULES
from optiframe.stages import STAGES

ROOT = Path(__file__).parents[2]
BACKENDS = os.environ.get("OPTIFRAME_TEST_BACKENDS", "numpy,torch,keras,jax").split(",")
DEVICE = os.environ.get("OPTIFRAME_TEST_DEVICE", "cpu")
"""Of torch's parameters."""
EXHAUSTIVE = bool(os.environ.get("OPTIFRAME_TEST_EXHAUSTIVE"))
"""Whether to run every combination where CI has time only for a selection."""


@contextlib.contextmanager
def precision(bits):
    """Set the frameworks' global precision, and put back what was there."""
    with contextlib.ExitStack() as stack:
        if "jax" in BACKENDS or os.environ.get("KERAS_BACKEND") == "jax":
            import jax

            stack.callback(jax.config.update, "jax_enable_x64", jax.config.jax_enable_x64)
            jax.config.update("jax_enable_x64", bits == 64)
        if "keras" in BACKENDS:
            import keras

            stack.callback(keras.backend.set_floatx, keras.backend.floatx())
            keras.backend.set_floatx(f"float{bits}")
            if keras.__version__.startswith("3"):  # Layers read a policy that caches floatx.
                stack.callback(keras.config.set_dtype_policy, "float32")
                keras.config.set_dtype_policy(f"float{bits}")
        yield


@contextlib.contextmanager
def registries():
    """Forget the rules and stages that are registered inside."""
    with mock.patch.dict(RULES), mock.patch.dict(STAGES):
        yield


def native(backend, array, dtype="float64"):
    """`array` as a parameter of the backend."""
    array = np.array(array, np.float64)
    if backend == "numpy":
        return array
    if backend == "cells":
        if dtype == "bfloat16":
            dtype = importlib.import_module("ml_dtypes").bfloat16
        halves = np.dtype(dtype).itemsize == 2
        return sys.modules["support.cells"].Cell(array.astype(dtype) if halves else array)
    if backend == "torch":
        import torch

        return torch.nn.Parameter(torch.tensor(array).to(DEVICE, getattr(torch, dtype)))
    if backend == "jax":
        import jax.numpy as jnp

        return jnp.asarray(array, dtype)
    import keras

    if keras.__version__.startswith("3"):
        return keras.Variable(array, dtype=dtype)
    import tensorflow as tf

    return tf.Variable(tf.cast(array, dtype))


def to_numpy(value):
    """A float64 copy of any backend's array or variable, or of a dict of them."""
    if isinstance(value, dict):
        return {name: to_numpy(item) for name, item in value.items()}
    if hasattr(value, "assign") and not callable(value.value):
        value = value.value
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        value = value.detach().cpu().double()
    return np.array(value.numpy() if hasattr(value, "numpy") else value, np.float64)


def make(backend, spec, params, dtype="float64", **options):
    """An `optiframe.Optimizer` over a dict of values. JAX needs the `float64` fixture."""
    params = {name: native(backend, value, dtype) for name, value in params.items()}
    return optiframe.Optimizer(spec, params, **options)


def falling_back(optimizer):
    """Why each parameter of a torch optimizer that takes no kernel does not."""
    return {name: x for name, x in optimizer.paths().items() if x.startswith("multi-tensor")}


def run(optimizer, grads):
    """Step through dicts of gradients, and return the parameters as NumPy."""
    for grad in grads:
        optimizer.step({n: None if g is None else np.array(g, float) for n, g in grad.items()})
    return to_numpy(optimizer.params)
