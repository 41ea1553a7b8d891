"""A mistake in a user's rule or stage gets an error that names the method, and changes nothing."""

import math
from operator import iadd

import numpy as np
import pytest

import optiframe
from optiframe import Slot
from support import make, run, to_numpy

pytestmark = pytest.mark.usefixtures("registries")
START = {"fine": np.ones(3), "w": np.ones((2, 3))}


def either(xp, x, branch):
    return xp.cond(xp.norm(x) > 1, branch, lambda: (x,))[0]


MISTAKES = {
    "broadcast": (lambda xp, x, s, k: (xp.sum(x, 0), s), r"shape \(1, 3\), not \(2, 3\)"),
    "scalar": (lambda xp, x, s, k: (k["lr"], s), r"shape \(\), not \(2, 3\)"),
    "turned": (lambda xp, x, s, k: (x.T, s), r"shape \(3, 2\), not \(2, 3\)"),
    "slot shape": (lambda xp, x, s, k: (x, {"m": xp.norm(x)}), r"'m'.*Slot\(shape=\(\)\)"),
    "missing slot": (lambda xp, x, s, k: (x, {}), r"slots \[\], not \['m'\]"),
    "unknown slot": (lambda xp, x, s, k: (x, s | {"v": x}), "Return each slot"),
    "no pair": (lambda xp, x, s, k: x, "returned an array. Return the"),
    "nothing": (lambda xp, x, s, k: None, "returned None"),
    "none for the array": (lambda xp, x, s, k: (None, s), "Return an array of shape"),
    "branch": (lambda xp, x, s, k: (x if xp.norm(x) > 1 else -x, s), "xp.where"),
    "branch on k": (lambda xp, x, s, k: (x * max(k["lr"], 1), s), "xp.maximum"),
    "float": (lambda xp, x, s, k: (x * float(xp.norm(x)), s), "Python number"),
    "math": (lambda xp, x, s, k: (x * math.sqrt(k["lr"]), s), "xp.sqrt"),
    "key": (lambda xp, x, s, k: (x * k["lrr"], s), "Did you mean 'lr'"),
    "operands": (lambda xp, x, s, k: (x + x.T, s), r"fails for w, of shape \(2, 3\)"),
    "operation": (lambda xp, x, s, k: (xp.sqr(x), s), "no such operation. Did you mean 'sqrt'"),
    "clip": (lambda xp, x, s, k: (xp.clip(x, 0, 1), s), r"Write xp.minimum\(.* It has abs, "),
    "keyword": (lambda xp, x, s, k: (x * xp.sum(x, dim=1), s), r"xp.sum\(x, axis=None\)"),
    "axis": (lambda xp, x, s, k: (x * xp.norm(x, 1), s), r"xp.norm\(x\); along an axis"),
    "steps": (lambda xp, x, s, k: (xp.orthogonalize(x, 5), s), "one triple for each"),
    "bare branch": (lambda xp, x, s, k: (either(xp, x, lambda: x), s), "not return a tuple"),
    "unlike branches": (lambda xp, x, s, k: (either(xp, x, lambda: (x, x)), s), "as many arrays"),
    "total in a branch": (
        lambda xp, x, s, k: (either(xp, x, lambda: (x * xp.total(x),)), s),
        "Take the total before",
    ),
    "read after +=": (lambda xp, x, s, k: (iadd(s["m"], x) - s["m"], s), r"again after `\+=`"),
    "slot kept by +=": (lambda xp, x, s, k: (iadd(s["m"], x), s), r"again after `\+=`"),
    "+= on a view": (lambda xp, x, s, k: (iadd(x.T, 1).T * x, s), r"again after `\+=`"),
    "masks beside foreign code": (
        lambda xp, x, s, k: (np.sign((x > 0) + (x > 1)) * x, s),
        "adds comparisons",
    ),
    "chain's names": (lambda xp, x, s, k: (x * k["t"], s), r"k has \['lr'\] and"),
    "not recorded": (lambda xp, x, s, k: (x.sum(0), s), r"shape \(3,\), not \(2, 3\)"),
}


def spec_with(method, body, **more):
    """A spec in which this method has `body` for matrices, and is harmless for the rest."""

    def own(self, xp, p, g, *rest):
        *change, s, k = rest
        x = change[0] if change else g
        return body(xp, x, s, k) if len(x.shape) == 2 else (x, s)

    members = {method: own, "slots": lambda self, shape: {"m": Slot()}, **more}
    if method == "update":
        optiframe.register_rule("mine")(type("Mine", (optiframe.Rule,), members))
        return {"name": "mine"}
    optiframe.register_stage("mine")(type("Mine", (optiframe.Stage,), members))
    return {"name": "sgd", "lr": 1, "mine": True}


@pytest.mark.parametrize("method", ["update", "gradient", "change"])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_error_names_the_method_and_the_remedy(mistake, method):
    body, remedy = MISTAKES[mistake]
    optimizer = make("numpy", spec_with(method, body), START)
    with pytest.raises(TypeError, match=rf"^mine\.{method} .*{remedy}"):
        run(optimizer, [START])


@pytest.mark.parametrize("mistake", ["broadcast", "branch", "not recorded", "read after +="])
def test_no_backend_changes_anything_first(backend, mistake):
    body, remedy = MISTAKES[mistake]
    optimizer = make(backend, spec_with("change", body) | {"accumulate": 2}, START, "float32")
    before = optimizer.state_dict(params=True)
    for _ in range(2):
        with pytest.raises(TypeError, match=rf"mine\.change .*{remedy}"):
            run(optimizer, [START])
    np.testing.assert_equal(optimizer.state_dict(params=True), before)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"slots": lambda self, shape: {"m": 0.0}}, r"mine\.slots returned"),
        ({"slots": lambda self, shape: {"m": Slot(shape)}}, r"mine\.slots: .*Slot\(shape="),
        ({"scalars": lambda self, xp, t, lr, carried: None}, r"mine\.scalars returned None"),
        ({"carried": {"n": 0.0}}, r"mine\.scalars must return .* 'n'"),
        ({"for_param": lambda self, info: True}, r"mine\.for_param returned True"),
    ],
)
@pytest.mark.parametrize("method", ["update", "change"])
def test_so_do_mistakes_in_the_other_methods(method, members, message):
    with pytest.raises(TypeError, match=message):
        run(make("numpy", spec_with(method, lambda xp, x, s, k: (x, s), **members), START), [START])


def test_scalars_that_need_a_python_count_are_named_where_it_is_traced():
    def scalars(self, xp, t, lr, carried):
        return {"lr": lr / math.sqrt(t)}

    spec = spec_with("update", lambda xp, x, s, k: (x, s), scalars=scalars)
    with pytest.raises(TypeError, match=r"mine\.scalars fails on arrays"):
        run(make("jax", spec, START, "float32"), [START])


@pytest.mark.parametrize("name", ["shrink", "weight_decay.l2", "clip_norm.scale", "shared"])
def test_a_rules_scalar_cannot_have_a_name_of_the_chain(name):
    @optiframe.register_stage("sharing")
    class Sharing(optiframe.Stage, frozen=True):
        def param_scalars(self, step, rule, lr, done):
            return {"shared": 2.0}

        def gradient(self, xp, p, g, s, k):
            return g, s

    spec = spec_with("update", lambda xp, x, s, k: (x, s), scalars=lambda *_: {name: 0.5})
    with pytest.raises(TypeError, match=rf"mine\.scalars returns '{name}'.*another name"):
        run(make("numpy", spec | {"clip_norm": 1, "sharing": True}, START), [START])


def test_a_name_that_the_chain_leaves_free_is_the_rules():
    def body(xp, x, s, k):
        return k["weight_decay"] * x, s

    spec = spec_with("update", body, scalars=lambda *_: {"weight_decay": 0.5})
    spec["weight_decay"] = {"value": 0.25, "mode": "unscaled"}
    np.testing.assert_array_equal(run(make("numpy", spec, START), [START])["w"], 1.25)


def test_paths_give_no_frameworks_error_as_a_reason():
    import torch

    spec = spec_with("update", lambda xp, x, s, k: (torch.sign(x), s))
    reason = make("torch", spec, START).native.paths()["w"]
    assert reason.endswith("uses code beyond the array interface")


def test_an_operator_that_cannot_be_recorded_runs_under_xla():
    spec = spec_with("update", lambda xp, x, s, k: (x // 0.4, s))
    np.testing.assert_array_equal(run(make("jax", spec, START, "float32"), [START])["w"], 3)


def test_code_that_cannot_be_recorded_still_runs(backend):
    def body(xp, x, s, k):
        return xp.lib.sin(x) * xp.total(x), s

    optimizer = make(backend, spec_with("gradient", body), START, "float32")
    run(optimizer, [START])
    np.testing.assert_allclose(to_numpy(optimizer.params)["w"], 1 - 6 * math.sin(1), rtol=1e-6)
