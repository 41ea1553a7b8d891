"""A user's code means the same on every backend, and a guess that it depends on is reported."""

import warnings

import numpy as np
import pytest

import optiframe
from optiframe import Rule, Slot, Stage
from optiframe.rules.base import RULES
from optiframe.spec import probing
from support import falling_back, make, run, to_numpy

pytestmark = pytest.mark.usefixtures("registries")
P, G = np.random.default_rng(0).normal(size=(2, 3, 4))
A, B = (G > 0) * 1.0, (P > 0) * 1.0


def in_place(xp, p, g, k):
    moved, factor = 1 * g, k["half"]
    moved *= 2
    factor *= 2
    return moved * factor * k["half"]


def by(xp, flag, g, other=None):
    return xp.cond(flag, lambda: (g,), lambda: (2 * g if other is None else other,))[0]


def reordered(xp, p, g, k):
    return xp.take(g, 3 - xp.argsort(g[0]), 1) * (xp.argsort(g) > 1)


CASES = {
    "sum": (lambda xp, p, g, k: (g > 0) + (p > 0), A + B),
    "difference": (lambda xp, p, g, k: -(g > 0) - (p > 0), -A - B),
    "product": (lambda xp, p, g, k: g * (g > 0), G * A),
    "mean": (lambda xp, p, g, k: g * xp.mean(g > 0), G * A.mean()),
    "total": (lambda xp, p, g, k: g * xp.total(g > 0), G * A.sum()),
    "numbers": (lambda xp, p, g, k: g * xp.where(g > 0, 1, -1), abs(G)),
    "transpose": (lambda xp, p, g, k: (g > 0) @ g.T @ g / len(g), A @ G.T @ G / 3),
    "logic": (lambda xp, p, g, k: ~(g > 0) | (p > 0) & (g != 0), np.maximum(1 - A, B)),
    "flag": (lambda xp, p, g, k: by(xp, k["on"], g) + by(xp, k["off"], p), G + 2 * P),
    "fraction as a flag": (lambda xp, p, g, k: by(xp, k["half"], g), G),
    "flags": (lambda xp, p, g, k: xp.both(xp.logical_not(k["off"]), g > 0) * k["two"], 2 * A),
    "inverted": (lambda xp, p, g, k: g * ~(k["on"] > 0) + p, P),
    "number from a branch": (lambda xp, p, g, k: g * xp.sum(by(xp, k["off"], g, 0.5)), 6 * G),
    "in a branch": (
        lambda xp, p, g, k: xp.cond(k["on"], lambda: ((g > 0) + (p > 0),), lambda: (g > 0,))[0],
        A + B,
    ),
    "indices": (reordered, G[:, 3 - G[0].argsort()] * (G.argsort() > 1)),
    "in place": (in_place, G),
}


def scalars(self, xp, t, lr, carried):
    return {"on": t % 2 == 1, "off": t > 5, "half": 0.5 * (t > 0), "two": (t > 0) + (t < 9)}


@pytest.mark.parametrize("is_recorded", [True, False])
def test_masks_flags_and_operators(backend, is_recorded):
    """Each case fills a slot, so that one compilation serves all. `xp.lib` takes the fallback."""

    def update(self, xp, p, g, s, k):
        new = {name: case(xp, p, g, k) for name, (case, _) in CASES.items()}
        return (self.size > 0) * (g if is_recorded else xp.lib.sin(g)), new

    members = {"update": update, "scalars": scalars, "__annotations__": {"size": float}}
    members |= {"slots": lambda self, shape: dict.fromkeys(CASES, Slot()), "size": 1.0}
    optiframe.register_rule("mine")(type("Mine", (Rule,), members))
    optimizer = make(backend, "mine", {"w": P}, "float32")
    moved = run(optimizer, [{"w": G}])["w"]
    np.testing.assert_allclose(moved, P + (G if is_recorded else np.sin(G)), atol=1e-6)
    slots = optimizer.state_dict()["params"]["w"]["slots"]
    for name, (_, expected) in CASES.items():
        np.testing.assert_allclose(slots[name], expected, rtol=1e-5, atol=1e-6, err_msg=name)
    if backend == "torch":
        assert bool(falling_back(optimizer.native)) != is_recorded


@pytest.mark.parametrize("case", CASES)
def test_each_kind_is_noticed_alone(case):
    members = {"gradient": lambda self, xp, p, g, s, k: (CASES[case][0](xp, p, g, k), s)}
    stage = optiframe.register_stage("mine")(type("Mine", (Stage,), members | {"scalars": scalars}))
    info = optiframe.ParamInfo.of_bare("w", P.shape)
    assert probing.use(stage(), [info]).wrapped == {"gradient", "scalars"}


def test_shipped_rules_get_the_frameworks_own_arrays():
    infos = [optiframe.ParamInfo.of_bare("w", shape) for shape in ((3,), (3, 2))]
    assert not [name for name, rule in RULES.items() if probing.use(rule(), infos).wrapped]


def test_a_rules_own_average():
    @optiframe.register_rule("mine")
    class Mine(Rule, frozen=True):
        def update(self, xp, p, g, s, k):
            return 0 * g, s

        def evaluation(self, xp, p, s):
            return (p > 0) + (p > -9)

    optimizer = make("numpy", "mine", {"w": P})
    run(optimizer, [{"w": G}])
    with optimizer.averaged():
        np.testing.assert_array_equal(to_numpy(optimizer.params)["w"], B + 1)


@pytest.fixture
def rows():
    @optiframe.register_stage("rows")
    class Rows(Stage, frozen=True):
        canonical = True

        value: float = 1.0

        def gradient(self, xp, p, g, s, k):
            return g - self.value * xp.mean(g, 1), s

    return {"name": "sgd", "rows": True}


@pytest.mark.parametrize("shape", [(6, 8), (2, 2, 3, 4)])
def test_a_guess_of_the_outputs_warns(rows, shape):
    params = {"w": np.ones(shape)}
    for spec in (rows, {"name": "normuon"}):
        with pytest.warns(optiframe.OptiframeWarning, match=r'w is a guess.*"outputs": \[0\]'):
            make("numpy", spec, params)
    for spec in (rows, {"name": "sgd", "centralize": True}):
        assert "! a guess that this spec's numbers depend on" in str(
            optiframe.explain(spec, params)
        )
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for spec in (
            rows | {"parameters": [{"match": "w", "outputs": [-1]}]},
            rows | {"groups": [{"match": "w", "rows": False}]},
            {"name": "normuon", "bare_outputs": "first"},
            {"name": "muon", "adjust_lr": "original"},
            *("muon", "soap", "adafactor", "sm3"),
        ):
            make("numpy", spec, params)


def test_a_stages_value_is_written_by_either_key(rows):
    settings = make("numpy", rows | {"parameters": [{"outputs": [0], "match": "w"}]}, {"w": P})
    settings.hyperparams["rows.value"] = 1.5
    assert settings.hyperparams["rows"] == settings.hyperparams["rows.value"] == 1.5
    del settings.hyperparams["rows.value"]
    assert settings.hyperparams["rows"] == 1
