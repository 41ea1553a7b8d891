"""The planner and the CPU's kernels, on rules with reductions, views and calls."""

import gc
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import optiframe
from optiframe.rules import RULES
from optiframe.spec import probing
from optiframe_torch.step.llvm import target
from optiframe_torch.step.tables import Tables
from support import EXHAUSTIVE, falling_back, make, random_rules, run
from support.problem import draw, relative_error

pytestmark = pytest.mark.filterwarnings("ignore:the role or layout")


@pytest.mark.parametrize("seed", range(150 if EXHAUSTIVE else 12))
@pytest.mark.long
def test_a_rule_that_nobody_has_seen(seed):
    error, fallen = random_rules.error_on_torch(seed)
    assert error < 1e-12 and not fallen


@pytest.mark.parametrize("seed", range(3))
def test_in_float32(seed):
    error, fallen = random_rules.error_on_torch(seed, "float32")
    assert error < 1e-5 and not fallen


@pytest.mark.parametrize("seed", range(6))
def test_on_torchs_operations(seed, without_llvmlite):
    error, fallen = random_rules.error_on_torch(seed)
    assert error < 1e-12 and len(fallen) == len(random_rules.SHAPES)


@pytest.mark.parametrize("shape", [(700, 130), (3, 70_001), (20_000, 5), (5, 900, 3, 3)])
@pytest.mark.parametrize("spec", ["adafactor", "sm3", {"name": "lamb", "centralize": True}])
def test_reductions_that_are_split_among_chunks(spec, shape):
    start, grads = draw(2, {"w": shape})
    results = (run(make(backend, spec, start), grads) for backend in ("torch", "numpy"))
    assert relative_error(*results, start) < 1e-12


@pytest.mark.parametrize("name", ["lamb", "adafactor"])
def test_groups_of_parameters_make_their_passes_in_turn(name, monkeypatch):
    monkeypatch.setattr(target, "GROUP_ELEMENTS", 30)
    start, grads = draw(4, {"a": (5, 7), "b": (7,), "c": (4, 6), "d": (), "e": (6, 6)})
    grads[2]["c"], spec = None, {"name": name, "lookahead": {"period": 2}}
    results = (run(make(backend, spec, start), grads) for backend in ("torch", "numpy"))
    assert relative_error(*results, start) < 1e-12


def test_a_nan_comes_through_a_maximum():
    start, (grad,) = draw(1, {"w": (40, 50)})
    grad["w"][3, 20], spec = np.nan, {"name": "sm3", "on_nonfinite": "ignore"}
    run(optimizer := make("torch", spec, start), [grad])
    slots = optimizer.state_dict()["params"]["w"]["slots"]
    assert [np.flatnonzero(np.isnan(slots[x])).tolist() for x in ("max_0", "max_1")] == [[3], [20]]


@pytest.mark.parametrize(
    ("spec", "passes"),
    [
        ("adamw", "one-pass"),
        ("lamb", "2 passes: sum, update"),
        ("novograd", "2 passes: sum, update"),
        ("prodigy", "2 passes: total, update"),
        ("sm3", "3 passes: max over axis 1, max over axis 0, update"),
        ("adafactor", "5 passes: sum over axis 1, sum over axis 0, sum, sum, update"),
        ("muon", "3 passes: sum, element-wise, [orthogonalize], update"),
        ({"name": "adamw", "centralize": True}, "2 passes: sum over axis 1, update"),
        ({"name": "adamw", "adaptive_clip": True}, "2 passes: sum over axis 1, update"),
        ({"name": "lamb", "cautious": True}, "3 passes: sum, sum, update"),
    ],
)
def test_the_passes_over_a_transformers_fused_projection(spec, passes):
    optimizer = optiframe.to_torch(spec, nn.TransformerEncoderLayer(8, 2, 16))
    assert optimizer.paths()["self_attn.in_proj_weight"] == passes
    assert not falling_back(optimizer)


def test_a_parameter_that_changed_its_shape_is_never_walked_as_before():
    param = nn.Parameter(torch.ones(4, 3))
    optimizer = optiframe.to_torch({"name": "sgd", "lr": 1}, [param])
    for shape in [(4, 3), (2, 3)]:
        param.data = torch.ones(shape)
        param.grad = torch.ones(shape)
        optimizer.step()
    assert not param.any() and optimizer.paths() == {"0": "multi-tensor: its shape has changed"}


def ranks(xp, g):
    return xp.argsort(xp.argsort(-xp.abs(xp.reshape(g, (-1,)))))


def largest_row(xp, g, k):
    rows = xp.sum(g * g, 1)
    return xp.where(rows >= xp.max(rows), g, 0.0)


ODD = {
    "a total of ranks": lambda xp, g, k: g * xp.total(ranks(xp, g) < 5),
    "ranks as numbers": lambda xp, g, k: xp.reshape(ranks(xp, g) - 1, g.shape) * 1.0,
    "arithmetic on indices": lambda xp, g, k: xp.take(g, 3 - xp.argsort(g[:, 0])),
    "a sum that two passes compare": largest_row,
    "a branch on scalars alone": lambda xp, g, k: (
        g * xp.cond(k["lr"] > 1, lambda: (k["lr"],), lambda: (2 * k["lr"],))[0]
    ),
    "a branch that gives a number": lambda xp, g, k: (
        g + xp.cond(k["lr"] < 1, lambda: (0.5,), lambda: (g,))[0]
    ),
    "masks that a branch adds up": lambda xp, g, k: xp.cond(
        xp.sum(g) > 0, lambda: (g * ((g > 0) + (g > 1)),), lambda: (g,)
    )[0],
    "a scalar that divides by 0": lambda xp, g, k: (
        g + xp.orthogonalize(g, scale=xp.expm1(0 * k["lr"]))
    ),
    "an empty array": lambda xp, g, k: g + xp.sum(g[4:]),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-12), ("float32", 1e-5)])
@pytest.mark.parametrize("name", ODD)
def test_odd_corners_of_the_interface(name, dtype, tolerance):
    class Odd(optiframe.Rule, frozen=True):
        def slots(self, shape):
            return {"last": optiframe.Slot()}

        def update(self, xp, p, g, s, k):
            return -k["lr"] * s["last"], {"last": ODD[name](xp, g, k)}

    (start, grads), spec = draw(9, {"a": (4, 21), "b": (4, 21)}), {"name": "odd", "lr": 0.1}
    with mock.patch.dict(RULES):
        optiframe.register_rule("odd")(Odd)
        optimizer = make("torch", spec, start, dtype)
        expected = run(make("numpy", spec, start), grads)
    assert relative_error(run(optimizer, grads), expected, start) < tolerance
    assert bool(falling_back(optimizer.native)) == (name == "an empty array")


def test_a_calls_result_goes_into_a_slot_whose_slices_come_first_in_memory():
    class Keeps(optiframe.Rule, frozen=True):
        def slots(self, shape):
            return {"last": optiframe.Slot()}

        def update(self, xp, p, g, s, k):
            return -s["last"], {"last": g @ (xp.transpose(g) @ g)}

    (start, grads), spec = draw(3, {"w": (3, 3, 5)}), {"name": "keeps"}
    spec["parameters"] = [{"match": "w", "stacked": [1]}]

    def turned(x):
        return torch.tensor(x).transpose(0, 1).contiguous().transpose(0, 1)

    with mock.patch.dict(RULES):
        optiframe.register_rule("keeps")(Keeps)
        optimizer = optiframe.Optimizer(spec, {"w": nn.Parameter(turned(start["w"]))})
        expected = run(make("numpy", spec, start), grads)
    for grad in grads:
        optimizer.step({"w": turned(grad["w"])})
    assert relative_error(run(optimizer, []), expected, start) < 1e-12
    assert not falling_back(optimizer.native)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("shape", [(3, 3), (300, 300)])
def test_on_torchs_operations_a_slot_takes_the_old_value_of_another(shape, count, without_llvmlite):
    class Lagging(optiframe.Rule, frozen=True):
        def slots(self, shape):
            return {"a": optiframe.Slot(), "b": optiframe.Slot()}

        def update(self, xp, p, g, s, k):
            return -k["lr"] * s["b"], {"a": s["a"] + g, "b": xp.transpose(s["a"])}

    params = [torch.nn.Parameter(torch.zeros(shape)) for _ in range(count)]
    with mock.patch.dict(RULES):
        optiframe.register_rule("lagging")(Lagging)
        optimizer, grad = optiframe.to_torch("lagging", params), torch.rand(shape)
    for param in params:
        param.grad = grad
    optimizer.step()
    optimizer.step()
    assert all(torch.equal(optimizer.state[param]["b"], grad.T) for param in params)


def test_the_memory_that_kernels_know_by_its_address_stays_alive(monkeypatch):
    def noted(tables, *shape):
        made.append(weakref.ref(x := zeros(tables, *shape)))
        return x

    made, zeros = [], Tables.zeros
    monkeypatch.setattr(Tables, "zeros", noted)
    start, grads = draw(2, {"w": (600, 120)})  # Its norm is split, and so has partial sums.
    found = run(optimizer := make("torch", "muon", start), grads)
    gc.collect()
    assert optimizer.metrics["step"] == 2 and len(made) > 4
    assert all(x() is not None for x in made)
    assert relative_error(found, run(make("numpy", "muon", start), grads), start) < 1e-12


def test_a_long_sum_of_short_rows_keeps_its_digits():
    param = nn.Parameter(torch.zeros(300_000, 3))
    param.grad = torch.full_like(param, 0.1)
    spec = {"name": "sgd", "lr": 1, "clip_update": {"value": 1e-3, "mode": "rms"}}
    optiframe.to_torch(
        spec | {"adaptive_clip": {"value": 50, "bare_outputs": "first"}}, [param]
    ).step()
    assert float(param[0, 0].detach()) == pytest.approx(-1e-3, rel=2e-5)


def test_many_shapes_are_examined_once_each(monkeypatch):
    params = [nn.Parameter(torch.ones(2, size)) for size in range(2, 30)]
    optimizer = optiframe.to_torch("adamw", params)
    monkeypatch.setattr(probing, "use", use := mock.Mock(wraps=probing.use))
    optimizer.step(grads=[torch.ones_like(param) for param in params])
    assert use.call_count < 5 and optimizer.metrics["step"] == 1
