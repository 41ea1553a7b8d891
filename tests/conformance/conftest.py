"""Every backend must pass these tests, on each of its paths."""

import importlib

import pytest

import support

TORCH_PATHS = ["without_llvmlite", "as_on_a_device"] * ("torch" in support.BACKENDS)


@pytest.fixture(params=[*support.BACKENDS, *TORCH_PATHS, "cells"])
def backend(request, float64):
    if request.param in TORCH_PATHS:
        request.getfixturevalue(request.param)
        return "torch"
    importlib.import_module("support.cells" if request.param == "cells" else request.param)
    return request.param
