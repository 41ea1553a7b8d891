"""The slots and scalars of a user's stage, against a loop that is written out."""

import warnings

import numpy as np
import pytest

import optiframe
from optiframe import ParamInfo, Slot, Stage
from optiframe.params.info import Described
from support import make, native, run, to_numpy

pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.filterwarnings("ignore:the role or layout"),
]
SPEC = {"name": "sgd", "lr": 0.5, "momentum": 0.5, "smooth": 0.25}
RNG = np.random.default_rng(0)


class Smooth(Stage, frozen=True):
    """Has each kind of state. Its names are those of the rule's slot and scalar."""

    canonical = True
    carried = {"fade": 1.0}  # noqa: RUF012

    weight: float = 0.5

    def slots(self, shape):
        return {"momentum_buffer": Slot(), "rows": Slot(1.0, (shape[0], 1)), "home": Slot("param")}

    def scalars(self, xp, t, lr, carried):
        return {"lr": lr / t, "fade": carried["fade"] * 0.9}

    def gradient(self, xp, p, g, s, k):
        m = xp.lerp(s["momentum_buffer"], g, self.weight)
        return m, {"momentum_buffer": m}

    def change(self, xp, p, g, change, s, k):
        rows = s["rows"] + xp.sum(s["momentum_buffer"] ** 2, 1)
        pull = k["lr"] * (s["home"] - p)
        return k["fade"] * change / rows + pull, {"rows": rows, "home": s["home"]}


@pytest.fixture(autouse=True)
def registered(registries):
    optiframe.register_stage("smooth")(Smooth)


def expected(p, grads, weight=0.25):
    home, m, velocity, rows = p, 0, 0, 1
    for t, g in enumerate(grads, 1):
        m = m + weight * (g - m)
        velocity = 0.5 * velocity + m
        rows = rows + (m * m).sum(1, keepdims=True)
        p = p + 0.9**t * -0.5 * velocity / rows + 0.5 / t * (home - p)
    return p


def draw(count, *shape):
    return RNG.normal(size=(count, *shape))


def close(a, b):
    np.testing.assert_allclose(a, b, rtol=1e-11, atol=1e-13)


def test_skips_absent_gradients_a_checkpoint_and_a_reset(backend):
    (a, *of_a), (b, *of_b) = draw(6, 3, 2), draw(6, 3, 2)
    first, second = (make(backend, SPEC, {"a": a, "b": b}) for _ in range(2))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optiframe.OptiframeWarning)
        run(first, [{"a": of_a[0], "b": of_b[0]}, {"a": of_a[1], "b": b * np.nan}])
        run(first, [{"a": of_a[1], "b": None}])
    second.load_state_dict(first.state_dict(params=True))
    result = run(second, [{"a": of_a[2], "b": of_b[2]}])
    close(result["a"], expected(a, of_a[:3]))
    close(result["b"], middle := expected(b, [of_b[0], of_b[2]]))
    second.reset("b")
    result = run(second, [{"a": of_a[at], "b": of_b[at]} for at in (3, 4)])
    close(result["a"], expected(a, of_a))
    close(result["b"], expected(middle, of_b[3:]))


def test_each_slice_of_a_stack_has_its_own_in_the_canonical_layout(backend):
    start, *grads = draw(4, 2, 4, 3)  # Two kernels, stored as (inputs, outputs).
    info = ParamInfo.of_layer("w", start.shape, "kernel", [[0], [2], [1]], stacked=1)
    optimizer = optiframe.Optimizer(SPEC, Described({"w": native(backend, start)}, [info]))
    result = run(optimizer, [{"w": g} for g in grads])["w"]
    for at in range(2):
        close(result[at].T, expected(start[at].T, [g[at].T for g in grads]))
    assert optimizer.state_dict()["params"]["w"]["slots"]["smooth_rows"].shape == (2, 3, 1)


def test_each_member_has_its_own_setting(backend):
    start, *grads = draw(4, 2, 3, 2)
    optimizer = make(backend, SPEC, {"w": start}, members=2)
    optimizer.hyperparams["smooth.weight"] = weights = [0.1, 0.7]
    result = run(optimizer, [{"w": g} for g in grads])["w"]
    for at, weight in enumerate(weights):
        close(result[at], expected(start[at], [g[at] for g in grads], weight))


def test_lookahead_restarts_them_with_the_rules(backend):
    start, *grads = draw(5, 3, 2)
    spec = SPEC | {"lookahead": {"period": 2, "reset_state": True}}
    result = run(make(backend, spec, {"w": start}), [{"w": g} for g in grads])["w"]
    middle = (start + expected(start, grads[:2])) / 2
    close(result, (middle + expected(middle, grads[2:])) / 2)


def test_the_frameworks_own_checkpoint_has_them(framework):
    start, *grads = draw(4, 3, 2)
    if framework == "jax":
        from flax import serialization

        tx, weights = optiframe.to_optax(SPEC), {"w": native("jax", start)}
        state = tx.init(weights)
        for g in grads:
            updates, state = tx.update({"w": g}, state, weights)
            weights = {"w": weights["w"] + updates["w"]}
            state = serialization.from_bytes(tx.init(weights), serialization.to_bytes(state))
        close(weights["w"], expected(start, grads))
        return
    first = make(framework, SPEC, {"w": start})
    second = make(framework, SPEC, run(first, [{"w": g} for g in grads[:2]]))
    if framework == "torch":
        second.native.load_state_dict(first.native.state_dict())
    else:
        first.native.save_own_variables(store := {})
        second.native.load_own_variables(store)
    close(run(second, [{"w": grads[2]}])["w"], expected(start, grads))


def test_rows_that_a_lazy_rule_leaves_keep_their_slots(backend):
    @optiframe.register_stage("tracked")
    class Tracked(Stage, frozen=True):
        def slots(self, shape):
            return {"visits": Slot(), "length": Slot(shape=())}

        def change(self, xp, p, g, change, s, k):
            return change, {"visits": s["visits"] + 1, "length": xp.norm(change)}

    optimizer = make(backend, {"name": "lazyadam", "tracked": True}, {"w": np.eye(3)})
    before = run(optimizer, [{"w": [[1] * 3, [1] * 3, [0] * 3]}])["w"]
    after = run(optimizer, [{"w": [[1] * 3, [0] * 3, [0] * 3]}])["w"]
    slots = to_numpy(optimizer.state_dict()["params"]["w"]["slots"])
    assert slots["tracked_visits"][:, 0].tolist() == [2, 1, 0]
    close(slots["tracked_length"], np.linalg.norm(after - before))


def test_explain_counts_them():
    model = {"w": np.zeros((3, 2))}
    (row,) = optiframe.explain(SPEC, model)
    assert row.state_bytes == 8 * (3 * 6 + 3)
