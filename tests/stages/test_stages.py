"""A stage that no executor or export has heard of is run or refused, and never skipped."""

import numpy as np
import pytest
import torch

import optiframe
from optiframe import Slot, Stage
from support import make, run


class Damp(Stage, frozen=True):
    """Scales the change, and on every second update also pulls towards the first weights."""

    factor: float

    def slots(self, shape):
        return {"origin": Slot("param")}

    def change(self, xp, p, g, change, s, k):
        return self.factor * change, {}

    def flags(self, step):
        return {"damp.pull": step.ends_period(2)}

    def after_rule(self, xp, u, k, flags):
        halfway = (u.param(xp) + u.old["damp_origin"]) / 2
        u.jump(xp, xp.both(flags["damp.pull"], flags["applies"]), halfway)


SPEC = {"name": "adam", "lr": 1, "eps": 0, "damp": {"factor": 0.5}}


@pytest.fixture(autouse=True)
def registered(registries):
    optiframe.register_stage("damp")(Damp)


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


def test_compare_finds_it_on_either_side():
    spec, plain = SPEC | {"lr": 0.01}, {"name": "adam", "lr": 0.01, "eps": 0}
    for sides in [(spec, plain), (plain, spec)]:
        comparison = optiframe.compare(*sides, steps=4, horizon=4, quiet=True)
        assert [finding.key for finding in comparison.findings] == ["damp"]
