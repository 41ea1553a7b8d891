"""L-BFGS against torch's, and SAM and Polyak's step against optax's."""

import copy

import jax
import numpy as np
import optax
import pytest
import torch

import optiframe
from support import make, native, to_numpy
from support.losses import START, X, Y, powers, solved, update
from support.problem import relative_error

pytestmark = pytest.mark.usefixtures("float64")
WOLFE = {"line_search_fn": "strong_wolfe"}


def valley(params, shift=0):
    """Rosenbrock's."""
    x = torch.cat([x.reshape(-1) for x in params.values()])
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 + shift - x[:-1]) ** 2).sum()


def weights():
    return {name: native("torch", x) for name, x in START.items()}


def train(optimizer, params, loss, steps):
    """The weights at each evaluation, and at the end. Each step has a loss of its own."""
    seen = []

    def closure():
        optimizer.zero_grad()
        seen.append(torch.cat([x.detach().reshape(-1) for x in params.values()]))
        value = loss(params, step / 8)
        value.backward()
        return value

    for step in steps:  # noqa: B007  The closure reads it.
        optimizer.step(closure)
    closure()
    return torch.stack(seen)


def bowl(params, shift):
    return powers("torch")(params, X, Y + shift)


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        (bowl, {"max_iter": 8}),
        (bowl, {"lr": 0.5, "max_iter": 5, "history_size": 2}),
        (bowl, {"max_eval": 3}),
        (bowl, {"tolerance_grad": 0.1}),
        (bowl, {"tolerance_change": 0.05}),
        (bowl, WOLFE | {"lr": 1e-3, "max_iter": 6}),
        (valley, WOLFE | {"max_iter": 8}),
        (valley, WOLFE | {"max_iter": 1}),
        (valley, WOLFE | {"lr": 30, "max_iter": 4, "max_eval": 30}),
        (valley, WOLFE | {"lr": 1e-4, "max_iter": 3, "max_eval": 4}),
    ],
)
def test_lbfgs_tries_the_same_points_as_torchs(loss, options):
    theirs, ours, back = weights(), weights(), weights()
    stock = torch.optim.LBFGS(theirs.values(), **options)
    spec = optiframe.from_native(stock)
    expected = train(stock, theirs, loss, range(3))
    found = train(optiframe.to_torch(spec, ours), ours, loss, range(3))
    torch.testing.assert_close(found, expected, atol=1e-9, rtol=0)
    assert torch.equal(
        train(optiframe.to_stock(spec, "torch", back), back, loss, range(3)), expected
    )


@pytest.mark.parametrize("how", ["adopt", "state dict"])
def test_a_run_of_torchs_lbfgs_goes_on(how):
    theirs, spec = weights(), {"name": "lbfgs", "max_iter": 3, "history_size": 4}
    stock = torch.optim.LBFGS(theirs.values(), max_iter=3, history_size=4)
    train(stock, theirs, bowl, range(2))
    ours = optiframe.Optimizer(spec, copy.deepcopy(theirs))
    if how == "adopt":
        ours.adopt(stock)
    else:
        ours.native.load_state_dict(stock.state_dict())
    found = train(ours.native, ours.params, bowl, [2])
    torch.testing.assert_close(found, train(stock, theirs, bowl, [2]), atol=1e-10, rtol=0)


def test_lbfgs_moves_between_layouts_and_over_stacks():
    spec = {"name": "lbfgs", "max_iter": 2, "history_size": 3, "lr": 0.2}
    expected = solved("numpy", spec)
    for said in ({"stacked": 1}, {"outputs": 1}):
        optimizer = make("torch", spec | {"parameters": [{"match": "w", **said}]}, START)
        assert relative_error(update(optimizer, "torch", 4), expected, START) < 1e-12


def test_lbfgs_refuses_groups_that_differ():
    params = weights()
    groups = [{"params": [params["w"]]}, {"params": [params["b"]], "lr": 0.5}]
    with pytest.raises(optiframe.SpecError, match="the groups' settings differ"):
        train(optiframe.to_torch("lbfgs", groups), params, bowl, [0])


def optax_end(tx):
    @jax.jit
    def step(params, state):
        value, grads = jax.value_and_grad(powers("jax"))(params, X, Y)
        is_sam = isinstance(state, optax.contrib.SAMState)
        slope = {"grad_fn": lambda params, _: jax.grad(powers("jax"))(params, X, Y)}
        updates, state = tx.update(grads, state, params, **slope if is_sam else {"value": value})
        return optax.apply_updates(params, updates), state

    params, state = START, tx.init(START)
    for _ in range(4):
        params, state = step(params, state)
    return to_numpy(params)


def test_sam_follows_optax():
    uphill = optax.chain(optax.contrib.normalize(), optax.sgd(0.3))
    stock = optax.contrib.sam(optax.adamw(0.05, weight_decay=0.2), uphill, opaque_mode=True)
    ours = solved("numpy", {"name": "adamw", "lr": 0.05, "weight_decay": 0.2, "sam": 0.3})
    assert relative_error(ours, optax_end(stock), START) < 1e-12


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"max_learning_rate": 0.05, "scaling": 0.5, "eps": 9.0},
        {"f_min": 9.0},
        {"f_min": 9.0, "variant": "sps+"},
    ],
)
def test_polyaks_step_follows_optax(keywords):
    spec = {"dialect": "optax", "name": "polyak_sgd", **keywords}
    for stock in (optax.polyak_sgd(**keywords), optiframe.to_stock(spec, "optax")):
        np.testing.assert_allclose(solved("numpy", spec)["w"], optax_end(stock)["w"], rtol=1e-10)
