"""The compiled pass for sums over all parameters."""

import numpy as np
import pytest

import optiframe
from support import make, native, run
from support.problem import draw, relative_error

SPEC = {
    "name": "prodigy",
    "d0": 0.01,
    "clip_update": 0.05,
    "groups": [{"match": "s", "rule": "sgd"}],
}


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-10), ("bfloat16", 0.01)])
def test_it_gives_the_references_numbers(dtype, tolerance, monkeypatch):
    start, grads = draw(12, {"w": (300, 200), "b": (7,), "s": ()})
    start = {name: np.zeros_like(x) for name, x in start.items()}
    grads[5]["b"] = None
    optimizer = make("torch", SPEC, start, dtype)
    run(optimizer, grads[:1])
    monkeypatch.delattr("optiframe_torch.step.eager.executor.Eager")
    expected = run(make("numpy", SPEC, start), grads)
    assert relative_error(run(optimizer, grads[1:]), expected, start) < tolerance


def test_groups_cannot_differ_in_what_the_estimate_rests_on():
    a, b = native("torch", 0), native("torch", 0)
    optimizer = optiframe.to_torch("prodigy", [{"params": [a]}, {"params": [b], "d_coef": 0.1}])
    (a + b).backward()
    with pytest.raises(optiframe.SpecError, match=r"^d_coef: the param groups differ"):
        optimizer.step()


@pytest.mark.parametrize("backend", ["torch", "numpy"])
def test_an_update_of_other_rules_alone_leaves_the_estimate(backend):
    start, grads = draw(8, {"w": (3, 2), "s": ()})
    spec = {key: x for key, x in SPEC.items() if key != "clip_update"}
    between = [*grads[:4], {"w": None, "s": 1.0}, *grads[4:]]
    plain, found = (run(make(backend, spec, start), each)["w"] for each in (grads, between))
    np.testing.assert_array_equal(found, plain)
