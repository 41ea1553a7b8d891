"""A stage that no executor or export has heard of is run or refused, and never skipped."""

from typing import ClassVar

import numpy as np
import pytest
import torch

import optiframe
from optiframe.base.fields import read_options
from optiframe.rules import Slot
from optiframe.stages import STAGES, Stage
from support import make, run


class Damp(Stage, frozen=True):
    """Scales the change, and on every second update also pulls towards the first weights."""

    key: ClassVar = "damp"

    factor: float

    @classmethod
    def read(cls, data, rule):
        return data.get(cls.key) and read_options(cls, data[cls.key], cls.key)

    def slots(self):
        return {"origin": Slot("param")}

    def scalars(self, step):
        return {"damp.factor": self.factor}

    def flags(self, step):
        return {"damp.pull": step.ends_period(2)}

    def adjust_change(self, xp, u, k):
        u.change = k["damp.factor"] * u.change

    def after_rule(self, xp, u, k, flags):
        halfway = (u.param(xp) + u.old["origin"]) / 2
        u.jump(xp, xp.both(flags["damp.pull"], flags["applies"]), halfway)


SPEC = {"name": "adam", "lr": 1, "eps": 0, "damp": {"factor": 0.5}}


@pytest.fixture(autouse=True)
def registered():
    STAGES.append(Damp)
    yield
    STAGES.remove(Damp)


def check(backend):
    optimizer, resumed = (make(backend, SPEC, {"w": [4, 4]}, "float32") for _ in range(2))
    run(optimizer, [{"w": [1, 1]}])
    resumed.load_state_dict(optimizer.state_dict(params=True))
    np.testing.assert_allclose(run(resumed, [{"w": [1, 1]}] * 2)["w"], 3, atol=1e-4)
    return resumed


def test_every_backend_runs_it(backend):
    check(backend)


def test_the_kernel_is_compiled_with_it():
    assert check("torch").native.paths() == {"w": "one-pass"}


@pytest.mark.parametrize("path", ["without_llvmlite", "as_on_a_device"])
def test_the_fused_kernel_declines_it(path, request):
    request.getfixturevalue(path)
    check("torch")


@pytest.mark.parametrize("library", ["torch", "keras", "keras2", "optax", "tensorforce", "d3rlpy"])
def test_every_export_refuses_it(library):
    model = torch.nn.Linear(1, 1) if library == "torch" else None
    with pytest.raises(optiframe.SpecError, match=r"damp: .* has none"):
        optiframe.to_stock(SPEC, library, model)
