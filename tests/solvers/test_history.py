"""L-BFGS's history: its order in the slots, and what it keeps between updates."""

import copy

import numpy as np
import pytest
import torch

import optiframe
from optiframe.backend import history
from support import make, to_numpy
from support.losses import START, X, Y, powers
from support.problem import relative_error

pytestmark = pytest.mark.usefixtures("float64")
SPEC = {"name": "lbfgs", "lr": 0.2, "max_iter": 3, "history_size": 7}


def run(optimizer, backend, steps):
    """Each step has a loss of its own, so that the history goes on changing."""
    for step in steps:
        optimizer.minimize(powers(backend), X, Y + np.sin(step) / 8)
    return to_numpy(optimizer.params)


def torchs_run(steps, **options):
    params = {name: torch.tensor(x, requires_grad=True) for name, x in START.items()}
    stock = torch.optim.LBFGS(params.values(), **{**dict([*SPEC.items()][1:]), **options})

    def closure():
        stock.zero_grad()
        loss = powers("torch")(params, X, Y + np.sin(step) / 8)
        loss.backward()
        return loss

    for step in range(steps):  # noqa: B007  The closure reads it.
        stock.step(closure)
    return stock, params


def is_torchs(found, steps, **options):
    return relative_error(found, to_numpy(torchs_run(steps, **options)[1]), START) < 1e-10


@pytest.mark.parametrize("backend", ["numpy", "torch"])
@pytest.mark.parametrize(
    "options", [{}, {"max_iter": 1}, {"history_size": 1}, {"history_size": 2}, {"max_iter": 7}]
)
def test_lbfgs_follows_torch_with_a_full_history(backend, options):
    assert is_torchs(run(make(backend, SPEC | options, START), backend, range(9)), 9, **options)


@pytest.mark.parametrize("said", [{"stacked": 1}, {"outputs": 1}])
def test_lbfgs_goes_on_with_a_full_history_in_other_layouts(said):
    optimizer = make("torch", SPEC | {"parameters": [{"match": "w", **said}]}, START)
    assert is_torchs(run(optimizer, "torch", range(6)), 6)


def test_lbfgs_takes_its_history_from_one_backend_to_another(framework, tmp_path):
    for at, backend in enumerate(["numpy", framework, "numpy"]):
        optimizer = make(backend, SPEC, START)
        if at:
            optimizer.load(tmp_path / "run")
        end = run(optimizer, backend, range(3 * at, 3 * at + 3))
        optimizer.save(tmp_path / "run", params=True)
    assert is_torchs(end, 9)


@pytest.mark.parametrize("steps", [2, 4])
def test_lbfgs_adopts_a_history(steps):
    stock, params = torchs_run(steps)
    optimizer = optiframe.Optimizer(SPEC, copy.deepcopy(params))
    optimizer.adopt(stock)
    assert is_torchs(run(optimizer, "torch", range(steps, 7)), 7)


def test_lbfgs_resumes_bit_for_bit_without_its_spare_vectors():
    whole, resumed = (make("torch", SPEC, START) for _ in range(2))
    run(whole, "torch", range(4))
    resumed.load_state_dict(whole.state_dict(params=True))
    np.testing.assert_equal(run(resumed, "torch", range(4, 8)), run(whole, "torch", range(4, 8)))
    assert 0 < len(history._SCRATCH[whole.native.storage][1]) <= 2 * SPEC["max_iter"]


def test_lbfgs_leaves_a_full_history_as_it_was_if_the_loss_raises():
    optimizer, calls = make("torch", SPEC, START), iter(range(2))
    run(optimizer, "torch", range(4))
    state = copy.deepcopy(optimizer.state_dict(params=True))
    with pytest.raises(StopIteration):
        optimizer.minimize(lambda params: powers("torch")(params, X, Y + next(calls)))
    np.testing.assert_equal(optimizer.state_dict(params=True), state)
    assert is_torchs(run(optimizer, "torch", range(4, 6)), 6)


@pytest.mark.parametrize("selector", ["w", "b"])
def test_lbfgs_reads_its_history_anew_after_a_reset(selector):
    def end(backend):
        optimizer = make(backend, SPEC, START)
        run(optimizer, backend, range(4))
        optimizer.reset(selector)
        return run(optimizer, backend, range(4, 8))

    assert relative_error(end("torch"), end("numpy"), START) < 1e-10


def test_lbfgs_keeps_the_released_slots_with_the_oldest_pair_first():
    run(optimizer := make("torch", SPEC, START), "torch", range(5))
    stock, _ = torchs_run(5)
    slots = optimizer.state_dict()["params"]["w"]["slots"]
    assert {*slots} == {"steps", "gradient_changes", "last_step", "last_gradient"}
    start = sum(np.size(START[name]) for name in [*START][: [*START].index("w")])
    theirs = torch.stack(next(iter(stock.state.values()))["old_stps"])[:, start:]
    found = slots["steps"].reshape(len(theirs), -1)
    np.testing.assert_allclose(found, theirs[:, : found.shape[1]], rtol=0, atol=1e-10)


def test_autocast_does_not_round_the_history_of_lbfgs():
    def end(enabled):
        params = {name: torch.tensor(x).float() for name, x in START.items()}
        optimizer = optiframe.Optimizer(SPEC, params)
        for _ in range(4):
            with torch.autocast("cpu", enabled=enabled):
                optimizer.minimize(lambda params: sum(x.cosh().sum() for x in params.values()))
        return to_numpy(params)

    assert relative_error(end(True), end(False), START) < 1e-5
