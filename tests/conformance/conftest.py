"""Every backend must pass these tests, on each of its paths."""

import contextlib
import importlib

import pytest

import optiframe
import support

TORCH_PATHS = ["without_llvmlite", "as_on_a_device"] * ("torch" in support.BACKENDS)


@pytest.fixture(params=[*support.BACKENDS, *TORCH_PATHS, "cells"])
def backend(request, float64):
    if request.param in TORCH_PATHS:
        request.getfixturevalue(request.param)
        return "torch"
    importlib.import_module("support.cells" if request.param == "cells" else request.param)
    return request.param


@pytest.fixture
def skip_warning(request):
    """The context in which an update is skipped. To tell the user, a device would have to stall."""
    if request.node.callspec.params["backend"] == "as_on_a_device":
        return contextlib.nullcontext()
    return pytest.warns(optiframe.OptiframeWarning, match="skipped")
