"""`reset` and `copy_member`, against optimizers that really are fresh or equal."""

import numpy as np
import pytest

from optiframe import SpecError
from support import make, run, to_numpy
from support.problem import draw

CHAIN = {"name": "nadam", "lr": 0.1, "lookahead": {"period": 3}, "moving_average": {"decay": 0.5}}
SHAPES = {"critic.head": (3, 2), "critic.body": (2,)}


def close(ours, expected):
    for name in expected:
        np.testing.assert_allclose(to_numpy(ours[name]), expected[name], atol=1e-12)


@pytest.mark.parametrize("count", ["per_parameter", "shared"])
def test_a_reset_layer_starts_afresh_and_the_rest_goes_on(backend, count):
    start, grads = draw(6, SHAPES)
    spec, head = CHAIN | {"count": count}, "critic.head"
    optimizer, untouched = (make(name, spec, start) for name in (backend, "numpy"))
    weights = run(optimizer, grads)
    optimizer.reset(head)
    optimizer.params = weights | {head: start[head]}
    resumed = make("numpy", spec, to_numpy(optimizer.params))
    resumed.load_state_dict(optimizer.state_dict())

    fresh = make("numpy", spec, start)
    expected = run(untouched, grads * 2) | {head: run(fresh, grads)[head]}
    for each in (optimizer, resumed):
        close(run(each, grads), expected)
        close(each.average, untouched.average | {head: fresh.average[head]})
        assert each.metrics["step"] == 12


def test_the_schedule_goes_on_after_a_reset(backend):
    lr = {"schedule": "exponential", "peak": 1, "rate": 0.5}
    optimizer = make(backend, {"name": "adam", "lr": lr, "eps": 0}, {"w": 0})
    optimizer.hyperparams["betas"] = (0.5, 0.5)
    run(optimizer, [{"w": 9}] * 2)
    optimizer.reset()
    assert run(optimizer, [{"w": -1}])["w"] == pytest.approx(-1 - 0.5 + 0.25)
    assert optimizer.hyperparams["betas"] == (0.5, 0.5)


def test_a_reset_drops_that_parameters_summed_gradients(backend):
    optimizer = make(backend, {"name": "sgd", "lr": 1, "accumulate": 2}, {"a": 0, "b": 0})
    run(optimizer, [{"a": 8, "b": 8}])
    optimizer.reset("a")
    assert run(optimizer, [{"a": 2, "b": 2}]) == {"a": -1, "b": -5}


def test_a_selector_that_matches_nothing_resets_nothing(backend):
    optimizer = make(backend, {"name": "sgd", "lr": 1, "momentum": 1}, {"w": 0})
    run(optimizer, [{"w": 1}])
    with pytest.raises(SpecError, match="'haed' matches no parameter"):
        optimizer.reset(["w", "haed"])
    assert run(optimizer, [{"w": 0}])["w"] == -2


def test_some_members_are_reset(backend):
    optimizer = make(backend, {"name": "sgd", "lr": 1, "momentum": 1}, {"w": [0] * 3}, members=3)
    run(optimizer, [{"w": [1] * 3}])
    optimizer.reset(idx=[0, 2])
    assert run(optimizer, [{"w": [0] * 3}])["w"].tolist() == [-1, -2, -1]


@pytest.mark.filterwarnings("error::optiframe.OptiframeWarning")
def test_copying_a_members_rate_is_no_second_schedule(backend):
    spec = {"name": "sgd", "lr": {"schedule": "linear", "peak": 1, "steps": 4}}
    optimizer = make(backend, spec, {"w": [0, 0]}, members=2)
    optimizer.hyperparams["lr"] = [2, 4]
    optimizer.copy_member(0, 1)
    assert run(optimizer, [{"w": [1, 1]}])["w"].tolist() == [-2, -2]


def test_a_copied_member_goes_on_as_its_source(backend):
    start, grads = draw(5, {name: (3, *shape) for name, shape in SHAPES.items()})
    optimizer, untouched = (make(name, CHAIN, start, members=3) for name in (backend, "numpy"))
    for each in (optimizer, untouched):
        each.hyperparams.update({"lr": [0.1, 0.2, 0.3], "moving_average.decay": [0.2, 0.5, 0.5]})
        for grad in grads:
            each.step(grad, active=[True, True, False])
    optimizer.copy_member(0, 2)
    assert optimizer.hyperparams["lr"].tolist() == [0.1, 0.2, 0.1]
    assert optimizer.metrics["step"].tolist() == [5, 5, 5]

    def copied(tree):
        return {name: x[[0, 1, 0]] for name, x in tree.items()}

    close(run(optimizer, map(copied, grads)), copied(run(untouched, grads)))
    close(optimizer.average, copied(untouched.average))
    with pytest.raises(IndexError, match="3 members"):
        optimizer.copy_member(0, 3)
