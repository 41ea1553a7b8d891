"""A stack trains as its slices would, each on its own."""

import numpy as np
import pytest

import support
from support.problem import draw

SPECS = {
    "muon": {"name": "muon", "adjust_lr": "original"},
    "normuon": {"name": "normuon", "weight_decay": {"cautious": True}},
    "lamb": {"name": "lamb", "weight_decay": 0.1},
    "adafactor": {"name": "adafactor", "weight_decay": 0.1},
    "soap": {"name": "soap", "precondition_frequency": 2},
    "clip": {"name": "sgd", "momentum": 0.5, "clip_norm": {"value": 2.0, "per_tensor": True}},
}


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", SPECS)
def test_every_rule_and_stage_sees_the_slices_apart(backend, name, axis):
    def apart(arrays):
        return {
            f"{n[0]}{i}": x for n in arrays for i, x in enumerate(np.moveaxis(arrays[n], axis, 0))
        }

    spec, (start, grads) = SPECS[name] | {"lr": 0.05}, draw(5, {"w": (4, 4, 4), "b": (3, 3)})
    said = spec | {"parameters": [{"match": ["w", "b"], "stacked": [axis]}]}
    expected = support.run(support.make("numpy", spec, apart(start)), map(apart, grads))
    stacked = apart(support.run(support.make(backend, said, start), grads))
    for key, x in expected.items():
        np.testing.assert_allclose(stacked[key], x, rtol=0, atol=1e-9)
    with pytest.warns(match="is a guess"):
        whole = apart(support.run(support.make("numpy", spec, start), grads))
    assert np.abs(whole["w0"] - expected["w0"]).max() > 1e-4


def test_the_members_of_an_ensemble_may_hold_stacks(backend):
    spec = {"name": "adafactor", "parameters": [{"match": "w", "stacked": 1}]}
    start, grads = draw(3, {"w": (2, 3, 4, 5)})
    both = support.run(support.make(backend, spec, start, members=2), grads)["w"]
    for member, stack in np.ndindex(2, 3):
        one, *steps = ({"w": x["w"][member, stack]} for x in (start, *grads))
        alone = support.run(support.make("numpy", "adafactor", one), steps)["w"]
        np.testing.assert_allclose(both[member, stack], alone, rtol=0, atol=1e-12)
