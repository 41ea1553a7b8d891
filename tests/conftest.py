import gc
import importlib
import os
import signal
from unittest import mock

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("MPLBACKEND", "Agg")

import pytest

import selection
import support

gc.set_threshold(50_000, 20, 20)  # A full collection walks all that three frameworks have loaded.

if flags := os.environ.get("OPTIFRAME_TEST_JAX_FLAGS"):
    # TensorFlow would abort at a flag that only JAX knows. Each reads them once, on first use.
    with mock.patch.dict(os.environ, XLA_FLAGS=f"{os.environ.get('XLA_FLAGS', '')} {flags}"):
        importlib.import_module("jax.numpy").ones(2)


def pytest_collection_modifyitems(config, items):
    """The selection is for CI. A run on a GPU, or of a test by its name, leaves nothing out."""
    is_by_name = any("::" in argument for argument in config.args)
    if not (support.EXHAUSTIVE or is_by_name or support.DEVICE != "cpu"):
        config.hook.pytest_deselected(items=[x for x in items if selection.is_left_out(x.nodeid)])
        items[:] = [x for x in items if not selection.is_left_out(x.nodeid)]


@pytest.fixture(params=support.BACKENDS)
def backend(request):
    """Each declared backend. One that cannot be imported fails the test; none is skipped."""
    importlib.import_module(request.param)
    return request.param


@pytest.fixture(params=[name for name in support.BACKENDS if name != "numpy"])
def framework(request):
    importlib.import_module(request.param)
    return request.param


@pytest.fixture
def float64():
    """JAX in x64 mode and Keras with floatx float64, for this test only."""
    with support.precision(64):
        yield


@pytest.fixture
def registries():
    """The test may register rules and stages."""
    with support.registries():
        yield


@pytest.fixture
def without_llvmlite(monkeypatch):
    """torch takes its multi-tensor path, as when llvmlite is not installed."""
    monkeypatch.setattr("optiframe_torch.step.kernels.cpu_module", lambda: None)


@pytest.fixture
def as_on_a_device(monkeypatch):
    """torch treats CPU tensors as it treats a GPU's: counters and flags stay in tensors."""
    monkeypatch.setattr("optiframe_torch.ops.on_host", lambda tensors: False)


@pytest.fixture
def ctrl_c():
    """A shell starts a job in the background with SIGINT ignored."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)
