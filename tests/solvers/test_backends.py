"""Every solver on every backend: the same numbers, saved runs, bad losses, and the native calls."""

import jax
import keras
import numpy as np
import optax
import pytest
import torch

import optiframe
from optiframe import OptiframeWarning, SpecError
from support import make, native, to_numpy
from support.losses import SPECS, START, X, Y, library, powers, solved, update
from support.problem import relative_error

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("float64")]
TRYING = ["sam", "lbfgs", "evolutionary"]
WITHOUT_A_BATCH = [name for name in SPECS if name not in ("subsample", "natural_gradient")]


@pytest.mark.parametrize("name", SPECS)
def test_a_run_is_the_references_and_resumes_bit_for_bit(framework, name, tmp_path):
    whole = make(framework, SPECS[name], START)
    update(whole, framework, 2)
    whole.save(tmp_path / "run", params=True)
    ends = [update(whole, framework, 2)]
    for backend in (framework, "numpy"):
        resumed = make(backend, SPECS[name], {n: 0 * x for n, x in START.items()})
        resumed.load(tmp_path / "run")
        ends.append(update(resumed, backend, 2))
    np.testing.assert_equal(ends[1], ends[0])
    tolerance = 1e-8 if name == "natural_gradient" else 1e-10  # NumPy takes differences.
    assert relative_error(ends[0], solved("numpy", SPECS[name]), START) < tolerance
    assert relative_error(ends[2], ends[0], START) < tolerance


@pytest.mark.parametrize("path", ["without_llvmlite", "as_on_a_device"])
@pytest.mark.parametrize("name", ["line_search", "lbfgs", "subsample"])
def test_the_other_torch_paths(path, name, request):
    request.getfixturevalue(path)
    assert relative_error(solved("torch", SPECS[name]), solved("numpy", SPECS[name]), START) < 1e-10


@pytest.mark.parametrize("name", [*TRYING, "line_search"])
def test_a_trial_that_is_not_finite_or_fails_leaves_the_weights(backend, name):
    optimizer, loss, calls = make(backend, SPECS[name], START), powers(backend), []

    def cliff(params, x, y, error=None):
        calls.append(None)
        result = loss(params, x, y)
        if len(calls) == 1:
            return result
        if error:
            raise error
        return (np.nan, result[1]) if backend == "numpy" else result + np.nan

    if name == "line_search":
        optimizer.minimize(cliff, X, Y)
        assert optimizer.metrics["step_share"] == 0
    else:
        with pytest.warns(OptiframeWarning, match="skipped"):
            optimizer.minimize(cliff, X, Y)
        assert (optimizer.metrics["step"], optimizer.metrics["skipped"]) == (0, 1)
    np.testing.assert_equal(to_numpy(optimizer.params), START)
    state, calls[:] = optimizer.state_dict(params=True), []
    with pytest.raises(KeyError):
        optimizer.minimize(cliff, X, Y, KeyError)
    np.testing.assert_equal(optimizer.state_dict(params=True), state)


@pytest.mark.parametrize("name", ["sam", "lbfgs", "multi_step"])
def test_gradients_alone_are_refused(backend, name):
    optimizer = make(backend, SPECS[name], START)
    params, refused = optimizer.params, pytest.raises(SpecError, match=f"{name} needs.*minimize")
    with refused:
        optimizer.step(START)
    with refused:
        if backend == "torch":
            params["w"].grad = torch.ones_like(params["w"])
            optimizer.native.step()
        elif backend == "keras":
            optimizer.native.apply([keras.ops.ones_like(params["w"])], [params["w"]])
        elif backend == "jax":
            optimizer.native.update(params, optimizer.native.init(params), params)
        else:
            optimizer.step({})
    np.testing.assert_equal(to_numpy(optimizer.params), START)


def closure_run(optimizer, params, calls=4):
    def closure():
        optimizer.zero_grad()
        loss = powers("torch")(params, X, Y)
        loss.backward()
        return loss

    losses = [optimizer.step(closure).item() for _ in range(calls)]
    assert losses[0] == pytest.approx(powers("numpy")(START, X, Y)[0])
    return to_numpy(params)


@pytest.mark.parametrize("name", WITHOUT_A_BATCH)
def test_a_closure_is_enough_on_torch(name):
    params = {key: native("torch", x) for key, x in START.items()}
    result = closure_run(optiframe.to_torch(SPECS[name], params), params)
    assert relative_error(result, solved("numpy", SPECS[name]), START) < 1e-10


def value_fn_run(tx, compiled=jax.jit, calls=4):
    def step(params, state):
        value, grads = jax.value_and_grad(powers("jax"))(params, X, Y)
        extra = {"value": value, "value_fn": powers("jax"), "x": X, "y": Y}
        updates, state = tx.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    params, step = jax.tree.map(jax.numpy.asarray, START), compiled(step)
    state = tx.init(params)
    for _ in range(calls):
        params, state = step(params, state)
    return to_numpy(params)


@pytest.mark.parametrize("name", WITHOUT_A_BATCH)
def test_value_fn_is_enough_in_optax(name):
    tx = optiframe.to_optax(SPECS[name])
    result = value_fn_run(tx, (lambda step: step) if name == "lbfgs" else jax.jit)
    assert relative_error(result, solved("numpy", SPECS[name]), START) < 1e-10


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("subsample", "needs the batch.*minimize"),
        ("natural_gradient", "divergence.*minimize"),
        ("lbfgs", "traced"),
    ],
)
def test_where_they_are_not_enough_the_error_says_what_is(name, message):
    with pytest.raises(SpecError, match=message):
        value_fn_run(optiframe.to_optax(SPECS[name]))
    if name != "lbfgs":
        params = {key: native("torch", x) for key, x in START.items()}
        with pytest.raises(SpecError, match=message):
            closure_run(optiframe.to_torch(SPECS[name], params), params)


def test_the_same_rows_are_drawn_from_any_frameworks_arrays(framework):
    optimizer, array = make(framework, SPECS["subsample"], START), library(framework)[1]

    def loss(params, batch, scale):
        return scale * powers(framework)(params, *batch["rows"])

    optimizer.minimize(loss, {"rows": [array(X), Y]}, 1.0)
    expected = solved("numpy", SPECS["subsample"], 1)
    assert relative_error(to_numpy(optimizer.params), expected, START) < 1e-10


@pytest.mark.parametrize("name", ["sam", "line_search", "lbfgs"])
def test_frozen_weights_stay_and_statistics_move_once(name):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))).double()
    model[1].bias.requires_grad_(False)
    mean = 0.1 * model[0](torch.tensor(X)).mean(0).detach()
    spec = SPECS[name] | {"groups": [{"match": "1.weight", "frozen": True}]}
    loss = optiframe.Optimizer(spec, model).minimize
    loss(lambda model: (model(torch.tensor(X)) - torch.tensor(Y)).square().mean())
    assert (model[1].weight.tolist(), model[1].bias.tolist()) == ([1] * 3, [0] * 3)
    torch.testing.assert_close(model[1].running_mean, mean)


def test_the_natural_gradient_goes_through_attention():
    torch.manual_seed(0)
    model, x = torch.nn.TransformerEncoderLayer(4, 1, 4, dropout=0), torch.randn(3, 2, 4)
    old = model(x).detach()

    def divergence(model):
        return (model(x) - old).square().mean()

    optimizer = optiframe.Optimizer(
        {"name": "natural_gradient", "lr": 1e-4, "damped_limit": False}, model
    )
    optimizer.minimize(lambda model: model(x)[0, 0, 0], divergence=divergence)
    assert divergence(model).item() == pytest.approx(1e-4, rel=0.1)


def test_value_fn_gets_a_whole_equinox_model():
    import equinox

    def loss(model):
        return model(X[0]).sum()

    model, spec = equinox.nn.MLP(2, 1, 3, 1, key=jax.random.key(0)), SPECS["sam"]
    tx, optimizer = optiframe.to_optax(spec), optiframe.Optimizer(spec, model)
    updates, _ = tx.update(equinox.filter_grad(loss)(model), tx.init(model), model, value_fn=loss)
    optimizer.minimize(loss)
    assert loss(equinox.apply_updates(model, updates)) == pytest.approx(loss(optimizer.params))
