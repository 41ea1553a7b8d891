"""The further stages, and the sums over all parameters that prodigy and clip_update need."""

import numpy as np
import pytest

from support import make, run
from support.problem import FURTHER_STAGES, draw, relative_error

SHAPES = {"w": (2, 4, 3), "b": (3,)}
STACKED = {"parameters": [{"match": "w", "stacked": 1}]}
PRODIGY = {"name": "prodigy", "d0": 0.01, "eps": 0.1, "weight_decay": 0.1}
SPECS = {
    "stages": {"name": "adamw", "lr": 0.05, **FURTHER_STAGES},
    "each tensor's norm": {"name": "adamw", "lr": 0.05, "cautious": True, "gradient_noise": 1},
    "two surveys": PRODIGY
    | STACKED
    | {
        "clip_update": 0.05,
        "gradient_noise": 0.1,
        "accumulate": 2,
        "clip_norm": {"value": 2, "per_tensor": True},
    },
}


@pytest.mark.filterwarnings("ignore:skipped an update")
@pytest.mark.parametrize("name", SPECS)
def test_a_run_with_gaps_follows_the_reference(backend, name):
    start, grads = draw(10, SHAPES)
    grads[4]["w"][0, 0, 0] = np.nan
    grads[0]["b"] = grads[1]["b"] = None
    optimizer, reference = (make(x, SPECS[name], start) for x in (backend, "numpy"))
    run(reference, grads[:3])
    optimizer.load_state_dict(reference.state_dict(params=True))
    assert relative_error(run(optimizer, grads[3:]), run(reference, grads[3:]), start) < 1e-10


def test_each_member_has_its_own_sums_and_its_own_reset(backend):
    spec, (start, grads) = PRODIGY | {"clip_update": 0.05}, draw(8, {"w": (2, 3), "b": (2,)})
    population = make(backend, spec, start, members=2)
    run(population, grads[:4])
    population.reset(idx=1)
    together = run(population, grads[4:])
    for member in (0, 1):
        own, *steps = ({n: x[member] for n, x in tree.items()} for tree in (start, *grads))
        alone = make("numpy", spec, own)
        halfway = run(alone, steps[:4])
        alone = make("numpy", spec, halfway) if member else alone
        ours = {name: x[member] for name, x in together.items()}
        assert relative_error(ours, run(alone, steps[4:]), own) < 1e-10


def test_resetting_a_layer_does_not_raise_prodigys_estimate(backend):
    optimizer = make(backend, PRODIGY, {"big": np.zeros(100), "small": 0})
    run(optimizer, [{"big": np.ones(100), "small": 1}] * 6)
    before = optimizer.state_dict()["counters"]["d_growth"]
    optimizer.reset("big")
    run(optimizer, [{"big": np.zeros(100), "small": 1}])
    assert 1 < before <= optimizer.state_dict()["counters"]["d_growth"] < 1.5 * before


def test_adopt_only_looks_at_a_late_parameters_first_gradient(backend):
    optimizer = make(backend, {"name": "adopt", "count": "shared"}, {"early": 0, "late": 0})
    assert run(optimizer, [{"early": 1, "late": None}, {"early": 1, "late": 1}])["late"] == 0
