"""Every backend must pass these tests, on each of its paths."""

import contextlib
import importlib

import pytest

import optiframe
import support

TORCH_PATHS = ["without_llvmlite", "as_on_a_device"] * ("torch" in support.BACKENDS)
EVERY = [*support.BACKENDS, *TORCH_PATHS, "cells"]


def marked(names):
    """Each Keras optimizer compiles its own step."""
    return [pytest.param(name, marks=[pytest.mark.long] * (name == "keras")) for name in names]


@pytest.fixture(params=marked(EVERY))
def backend(request, float64):
    return prepared(request)


@pytest.fixture(params=marked(name for name in EVERY if name != "numpy"))
def narrow_backend(request):
    """Those that store 16-bit weights. The reference has float64 only; the cells are NumPy's."""
    return prepared(request)


def prepared(request):
    if request.param in TORCH_PATHS:
        request.getfixturevalue(request.param)
        return "torch"
    importlib.import_module("support.cells" if request.param == "cells" else request.param)
    return request.param


@pytest.fixture
def skip_warning(request):
    """The context in which an update is skipped. To tell the user, a device would have to stall."""
    backend = request.node.callspec.params["backend"]
    if backend == "as_on_a_device" or (backend == "torch" and support.DEVICE != "cpu"):
        return contextlib.nullcontext()
    return pytest.warns(optiframe.OptiframeWarning, match="skipped")
