"""Every optimizer that the installed libraries ship is read, or refused by name with a reason."""

import inspect

import keras
import optax
import pytest
import torch

from support.dialects import assert_covers, subclasses_in

_MAKE_NO_OPTIMIZER = ("normalize", "reduce_on_plateau", "split_real_and_imaginary")
_PARTS = ("scale_by_", "differentially_private_", "hutchinson_", "schedule_free_eval_")


def functions_in(module, source):
    found = inspect.getmembers(module, lambda x: inspect.isfunction(x) and source in x.__module__)
    return {name for name, _ in found if not name.startswith((*_PARTS, *_MAKE_NO_OPTIMIZER))}


@pytest.mark.parametrize(
    ("dialect", "names", "count"),
    [
        ("torch", subclasses_in(torch.optim, torch.optim.Optimizer), "15 of 15"),
        ("keras", subclasses_in(keras.optimizers, keras.optimizers.Optimizer), "15 of 16"),
        ("optax", functions_in(optax, "alias") | {"lookahead", "MultiSteps"}, "30 of 31"),
        ("optax", functions_in(optax.contrib, "contrib"), "6 of 21"),
    ],
)
def test_the_library_is_covered_as_the_docs_say(dialect, names, count):
    assert_covers(dialect, names, count, wrappers=("LossScaleOptimizer", "lookahead", "MultiSteps"))
