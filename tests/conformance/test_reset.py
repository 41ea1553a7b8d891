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


ADAM = {"name": "adam", "lr": 0.1, "betas": [0.5, 0.75], "moving_average": {"decay": 0.5}}
MARKED = np.array([[True, False], [False, False], [True, True]])


def by_hand(w, grads, restart):
    """Adam with an average. `restart` edits (m, v, t, average, w) before the fourth update."""
    m, v, t, average = 0 * w, 0 * w, 0, w
    for number, g in enumerate(grads):
        if number == 3:
            m, v, t, average = restart(m, v, t, average, w)
        m, v, t = 0.5 * m + 0.5 * g, 0.75 * v + 0.25 * g * g, t + 1
        w = w - 0.1 * m / (1 - 0.5**t) / (np.sqrt(v / (1 - 0.75**t)) + 1e-8)
        average = 0.5 * average + 0.5 * w
    return w, average


RESTARTS = {
    "adam_rel": ({"parts": "count"}, lambda m, v, t, a, w: (m, v, 0, a)),
    "target_stays": ({"parts": ["slots", "count"]}, lambda m, v, t, a, w: (0, 0, 0, a)),
    "average": ({"parts": ["average"]}, lambda m, v, t, a, w: (m, v, t, w)),
    "redo": (
        {"mask": MARKED, "parts": ["slots"]},
        lambda m, v, t, a, w: (m * ~MARKED, v * ~MARKED, t, a),
    ),
    "masked": (
        {"mask": {"head": MARKED}},
        lambda m, v, t, a, w: (m * ~MARKED, v * ~MARKED, 0, np.where(MARKED, w, a)),
    ),
    "nothing_marked": ({"mask": np.zeros((3, 1), bool)}, lambda m, v, t, a, w: (m, v, t, a)),
}


def test_a_mask_and_parts_restart_just_what_they_name(backend):
    start, grads = draw(6, SHAPES)
    optimizer = make(backend, ADAM, start)
    fresh = optimizer.state_dict(params=True)
    for options, restart in RESTARTS.values():
        optimizer.load_state_dict(fresh)
        run(optimizer, grads[:3])
        optimizer.reset("head", **options)
        weights = run(optimizer, grads[3:])
        for name, edit in zip(SHAPES, (restart, lambda *state: state[:4]), strict=True):
            expected, average = by_hand(start[name], [g[name] for g in grads], edit)
            close(weights, {name: expected})
            close(optimizer.average, {name: average})


def test_slow_weights_restart_under_the_mask_and_go_on_elsewhere(backend):
    spec = {"name": "sgd", "lr": 1, "lookahead": {"period": 3, "step_size": 0.5}}
    optimizer = make(backend, spec, {"w": [0, 0]})
    run(optimizer, [{"w": [1, 1]}] * 2)
    optimizer.params = {"w": np.array([100.0, -2.0])}
    optimizer.reset(mask=[True, False], parts="slots")
    assert run(optimizer, [{"w": [1, 1]}])["w"].tolist() == [99.5, -1.5]


def test_weights_that_are_drawn_after_a_partial_reset_are_not_pulled_back(backend):
    spec = {"name": "sgd", "lr": 1, "lookahead": {"period": 3, "step_size": 0.5}}
    optimizer = make(backend, spec, {"w": [0, 0]})
    run(optimizer, [{"w": [1, 1]}] * 2)
    optimizer.reset(parts="slots")
    optimizer.params = {"w": np.array([100.0, 50.0])}
    assert run(optimizer, [{"w": [1, 1]}])["w"].tolist() == [99.5, 49.5]


def test_each_member_has_its_own_mask(backend):
    spec = {"name": "sgd", "lr": 1, "momentum": 1}
    optimizer = make(backend, spec, {"w": np.zeros((3, 2))}, members=3)
    run(optimizer, [{"w": np.ones((3, 2))}])
    optimizer.reset(mask=np.array([[1, 0], [0, 0], [1, 1]], bool), idx=[0, 1])
    assert optimizer.state_dict()["params"]["w"]["counts"]["step"] == [0, 1, 1]
    assert run(optimizer, [{"w": np.zeros((3, 2))}])["w"].tolist() == [[-1, -2], [-2, -2], [-2, -2]]


@pytest.mark.parametrize("state", ["bfloat16", "8bit"])
def test_a_mask_restarts_compact_slots(narrow_backend, state):
    spec = {"name": "sgd", "lr": 1, "momentum": 1, "precision": {"state": state}}
    optimizer = make(narrow_backend, spec, {"w": np.zeros((2, 4096))}, "float32")
    run(optimizer, [{"w": np.ones((2, 4096))}])
    optimizer.reset(mask=np.array([[True], [False]]))
    assert np.unique(run(optimizer, [{"w": np.zeros((2, 4096))}])["w"], axis=1).tolist() == [
        [-1],
        [-2],
    ]


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        (ADAM, {"parts": ["slot"]}, "parts: .*Did you mean 'slots'"),
        (ADAM, {"parts": []}, "parts: the list is empty"),
        (ADAM, {"mask": MARKED}, r"mask: its shape is \(3, 2\), but critic.body has \(2,\)"),
        (ADAM, {"mask": np.ones(2, bool)}, "a vector could lie along several axes of critic.head"),
        (ADAM, {"mask": {"head": np.ones((3, 2))}}, "expected booleans"),
        (ADAM, {"mask": {"haed": MARKED}}, "'haed' matches no parameter"),
        ("schedule_free_sgd", {"mask": {"head": MARKED}}, "would move all of its weights"),
        ("adafactor", {"mask": {"head": MARKED}}, "keeps row_var, col_var"),
        (ADAM | {"moving_average": {"equal_weight": True}}, {"parts": "count"}, "by the count"),
    ],
)
def test_a_reset_that_cannot_be_done_changes_nothing(spec, options, message):
    start, grads = draw(2, SHAPES)
    optimizer, untouched = (make("numpy", spec, start) for _ in range(2))
    run(optimizer, grads)
    with pytest.raises((ValueError, TypeError), match=message):
        optimizer.reset(**options)
    close(run(optimizer, grads), run(untouched, grads * 2))
