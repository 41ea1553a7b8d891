"""`xp.total` in rules and stages, against sums that are written out."""

import warnings

import numpy as np
import pytest

import optiframe
from optiframe import Slot, Stage
from optiframe.step import totals
from support import ROOT, make, pages, run

pytestmark = pytest.mark.usefixtures("float64", "registries")
RNG = np.random.default_rng(0)
SHAPES = {"a": (3, 2), "b": (4,), "stack": (2, 3, 2)}
STACK = {"parameters": [{"match": "stack", "stacked": 1}]}


def draw(count, lead=()):
    return [{n: RNG.normal(size=(*lead, *x)) for n, x in SHAPES.items()} for _ in range(count)]


def close(result, expected):
    for name, value in expected.items():
        np.testing.assert_allclose(result[name], value, rtol=1e-11, atol=1e-13, err_msg=name)


@pytest.fixture
def spec():
    """Four totals, of which each needs the one before. The rule's norm makes it run by slice."""

    @optiframe.register_stage("whiten")
    class Whiten(Stage, frozen=True):
        def gradient(self, xp, p, g, s, k):
            centered = g - xp.total(g) / xp.total(xp.full(None, 1.0, g))
            return centered / xp.sqrt(xp.total(centered**2)), {}

        def change(self, xp, p, g, change, s, k):
            return change / xp.total(xp.abs(change)), {}

    @optiframe.register_rule("summed")
    class Summed(optiframe.Rule, frozen=True):
        def slots(self, shape):
            return {"m": Slot()}

        def update(self, xp, p, g, s, k):
            m = s["m"] + g
            return -m / xp.total(xp.norm(m)), {"m": m}

    return {"name": "summed", "whiten": True, "groups": [{"match": "b", "whiten": False}]} | STACK


def written_out(params, every):
    params, m = dict(params), dict.fromkeys(params, 0)
    for grads in every:
        grads = {name: g for name, g in grads.items() if g is not None}
        own = [name for name in grads if name != "b"]
        flat = np.concatenate([grads[name].ravel() for name in own])
        grads |= {n: (grads[n] - flat.mean()) / np.linalg.norm(flat - flat.mean()) for n in own}
        m |= {name: m[name] + g for name, g in grads.items()}
        tensors = [x for n in grads for x in (m[n] if n == "stack" else [m[n]])]
        changes = {name: -m[name] / sum(map(np.linalg.norm, tensors)) for name in grads}
        size = sum(np.abs(changes[name]).sum() for name in own)
        params |= {n: params[n] + x / (size if n in own else 1) for n, x in changes.items()}
    return params


def test_dependent_totals_with_a_group_a_stack_a_skip_and_an_absent_gradient(backend, spec):
    start, first, skipped, partial, last = draw(5)
    skipped["b"][0], partial["a"] = np.inf, None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optiframe.OptiframeWarning)
        result = run(make(backend, spec, start), [first, skipped, partial, last])
    close(result, written_out(start, [first, partial, last]))


def test_each_member_has_its_own_totals(backend, spec):
    start, *grads = draw(3, lead=(2,))
    result = run(make(backend, spec, start, members=2), grads)
    for at in range(2):
        got, own, *of_member = ({n: x[at] for n, x in d.items()} for d in (result, start, *grads))
        close(got, written_out(own, of_member))


def test_clip_norm_takes_the_norm_of_what_an_earlier_stage_gives_it(backend):
    @optiframe.register_stage("squared", before="clip_norm")
    class Squared(Stage, frozen=True):
        def gradient(self, xp, p, g, s, k):
            return g * g, {}

    start, *grads = draw(3)
    spec = {"name": "sgd", "lr": 1, "squared": True, "clip_norm": 0.5, "accumulate": 2}
    squares = {name: ((grads[0][name] + grads[1][name]) / 2) ** 2 for name in start}
    norm = np.sqrt(sum((x * x).sum() for x in squares.values()))
    expected = {name: start[name] - 0.5 / norm * x for name, x in squares.items()}
    close(run(make(backend, spec, start), grads), expected)


def test_the_dry_run_leaves_what_a_rule_changes_in_place(backend):
    @optiframe.register_rule("in_place")
    class InPlace(optiframe.Rule, frozen=True):
        def slots(self, shape):
            return {"m": Slot()}

        def update(self, xp, p, g, s, k):
            m = s["m"]
            m += g
            return -m * xp.total(m), {"m": m}

    assert run(make(backend, "in_place", {"w": [0]}), [{"w": [1]}] * 2)["w"] == -1 - 4


def test_unequal_numbers_of_calls_are_refused(backend):
    @optiframe.register_stage("uneven")
    class Uneven(Stage, frozen=True):
        def gradient(self, xp, p, g, s, k):
            return g / sum(xp.total(g * g) for _ in g.shape), {}

    start, grads = draw(2)
    with pytest.raises(TypeError, match=r"uneven\.gradient calls xp\.total \d times for"):
        run(make(backend, {"name": "sgd", "uneven": True} | STACK, start), [grads])


def test_a_host_that_splits_the_model_can_tell_from_the_spec(spec):
    clipped = {"name": "adam", "clip_norm": 1}
    asking = [
        {"name": "adam", "whiten": True},
        {"name": "adam", "groups": [{"match": "head", "rule": "summed"}]},
        {"name": "prodigy"},
        clipped | {"groups": [{"match": "head", "clip_norm": False}]},
    ]
    assert all(totals.are_likely(optiframe.Spec(x)) for x in asking)
    assert not totals.are_likely(optiframe.Spec(clipped | {"cautious": True}))


def test_the_manuals_obgd_follows_the_papers_loop(backend):
    (code,) = (x for *_, x in pages.blocks(ROOT / "docs/rules.md") if "class ObGD" in x)
    exec(code.partition("\n\n\n")[0], {"optiframe": optiframe, "Positive": optiframe.Positive})
    weights, *every = draw(7)
    optimizer = make(backend, {"name": "obgd", "lr": 0.01}, weights)
    traces, bounded = dict.fromkeys(weights, 0), []
    for step, (grads, delta) in enumerate(zip(every, [0.3, -4, 0.9, -0.2, 7, 1], strict=True)):
        optimizer.hyperparams["delta"] = delta
        result = run(optimizer, [grads])
        traces = {name: 0.99 * 0.8 * z + grads[name] for name, z in traces.items()}
        bound = 0.01 * 2 * max(abs(delta), 1) * sum(np.abs(z).sum() for z in traces.values())
        size = 0.01 / bound if bound > 1 else 0.01
        weights = {name: w - size * delta * traces[name] for name, w in weights.items()}
        close(result, weights)
        bounded.append(bound > 1)
        if step == 2:  # An episode ends.
            optimizer.reset()
            traces = dict.fromkeys(weights, 0)
    assert any(bounded) and not all(bounded)
