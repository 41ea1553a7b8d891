"""Each option of the solvers, on problems whose steps are worked out by hand."""

import numpy as np
import pytest

import optiframe
from optiframe import Spec, SpecError
from support import make
from support.losses import START, TRPO, X, Y, of_one_weight, on_a_parabola, powers, solved
from support.problem import relative_error

FAR = {"name": "sgd", "lr": 2.5}
"""From 1 on w^2, its step is -5."""


@pytest.mark.parametrize(
    ("search", "tried", "end"),
    [
        (True, [-4, -1.5, -0.25], -0.25),
        ({"factor": 0.1}, [-4, 0.5], 0.5),
        (2, [-4, -1.5], 1),
        ({"trials": 2, "undo": "never"}, [-4, -1.5], -1.5),
        ({"undo": "if_full_step_no_better"}, [-4], 1),
        ({"accept": "best"}, [-4, -1.5, -0.25, 0.375], -0.25),
        ({"accept": "ratio", "ratio": 0.9, "undo": "never"}, [-4, -2.75, -2.125], -2.75),
    ],
)
def test_a_line_search(search, tried, end):
    optimizer, w, seen = on_a_parabola(FAR | {"line_search": search})
    assert (seen, w) == ([1, *tried], end)
    assert optimizer.metrics["step_share"] == (1 - end) / 5


def test_the_ratio_says_when_a_gain_is_enough():
    def tried(ratio):  # The full step gains 0.36 of the loss.
        search = {"accept": "ratio", "ratio": ratio, "trials": 2}
        return on_a_parabola({"name": "sgd", "lr": 0.1, "line_search": search})[2]

    assert (tried(0.3), tried(0.4)) == ([1, 0.8], pytest.approx([1, 0.8, 0.85]))


def test_the_average_and_the_count_follow_the_step_that_was_taken():
    optimizer, w, _ = on_a_parabola(FAR | {"line_search": True, "moving_average": {"decay": 0.5}})
    assert (w, optimizer.average["w"], optimizer.metrics["step"]) == (-0.25, 0.375, 1)


def test_the_search_shortens_the_clipped_step():
    assert on_a_parabola(FAR | {"line_search": True, "clip_update": 3})[1:] == (-0.5, [1, -2, -0.5])


def test_lookahead_pulls_back_after_the_search():
    spec = FAR | {"line_search": True, "lookahead": {"period": 2}}
    assert on_a_parabola(spec, calls=2)[1] == (1 + 0.25**2) / 2


def test_the_wolfe_search_goes_back_from_a_loss_that_is_not_finite():
    spec = {"name": "lbfgs", "line_search_fn": "strong_wolfe"}
    _, w, seen = of_one_weight(
        spec,
        0.5,
        lambda w: 10 * w - np.log(w) if w > 0 else np.nan,
        lambda w: 10 - 1 / w if w else 0.0,
    )
    assert (seen[1], w) == (-0.5, pytest.approx(0.1))


@pytest.mark.parametrize(
    "more", [{"line_search": True}, {"multi_step": {"steps": 1, "max_norm": 1}}]
)
def test_steps_of_16_bit_weights_are_not_judged(more):
    optimizer = make("torch", FAR | more, {"w": 1}, "bfloat16")
    with pytest.raises(SpecError, match="cannot judge a step of bfloat16"):
        optimizer.minimize(lambda params: params["w"])


def test_a_list_of_rows_is_not_left_whole():
    optimizer = make("numpy", FAR | {"subsample": 0.5}, START)
    with pytest.raises(ValueError, match="the list of 12"):
        optimizer.minimize(powers("numpy"), X, [*range(12)])


def test_a_search_goes_on_past_a_loss_that_is_not_finite():
    spec = FAR | {"line_search": {"accept": "best"}}
    assert (
        of_one_weight(spec, 1.0, lambda w: w * w if w > -1 else np.nan, lambda w: 2 * w)[1] == -0.25
    )


@pytest.mark.parametrize(
    "more", [{"line_search": True}, {"sam": 0.5}, {"name": "polyak_sgd"}, {"name": "evolutionary"}]
)
def test_maximizing_is_minimizing_the_negative(more):
    climbed = of_one_weight(
        FAR | more | {"maximize": True}, 1.0, lambda w: -w * w, lambda w: -2 * w
    )
    assert climbed[1] == on_a_parabola(FAR | more)[1] != 1


def test_sam_takes_the_gradient_uphill():
    _, w, seen = on_a_parabola({"name": "sgd", "lr": 0.25, "sam": 0.5})
    assert (seen, w) == ([1, 1.5], 0.25)


@pytest.mark.parametrize(
    ("repeats", "end"),
    [
        (2, 0.375),
        ({"steps": 2, "schedules_count_calls": True}, 0.25),
        ({"steps": 2, "max_norm": 0.25}, 0.75),
    ],
)
def test_several_steps(repeats, end):
    rate = {"schedule": "piecewise", "boundaries": [1], "values": [0.25, 0.125]}
    optimizer, w, _ = on_a_parabola({"name": "sgd", "lr": rate, "multi_step": repeats})
    assert (w, optimizer.metrics["step"]) == (end, 2)


def drawn(subsample, rows=10):
    optimizer, seen = (
        make("numpy", {"name": "sgd", "multi_step": 8, "subsample": subsample}, {"w": 0}),
        [],
    )

    def loss(params, a, b):
        seen.append(a.tolist())
        assert (b == -a[:, None]).all()
        return 0.0, {"w": 1.0}

    optimizer.minimize(loss, np.arange(10), -np.arange(rows)[:, None])
    return seen


def test_the_rows_of_a_subsample():
    assert {len({*rows}) for rows in drawn(0.39)} == {3}
    assert drawn(3) == drawn(0.3) != drawn({"rows": 3, "seed": 1})
    assert len({*map(tuple, drawn(3))}) > 6
    assert min(len({*rows}) for rows in drawn({"rows": 6, "replace": True})) < 6
    assert (drawn(0.01)[0][1:], drawn(50)[0]) == ([], [*range(10)])
    with pytest.raises(ValueError, match="one number of rows, but they have 9 and 10"):
        drawn(0.5, rows=9)


def test_an_evolutionary_step_is_the_mean_of_the_jumps_turned_downhill():
    spec = {"name": "evolutionary", "lr": 0.1, "samples": 400}
    _, w, (_, *tried) = of_one_weight(spec, 0.0, lambda w: w, lambda w: np.nan)
    assert w == pytest.approx(-np.abs(tried).mean())
    assert np.std(tried) == pytest.approx(0.1, rel=0.1)
    assert of_one_weight(spec | {"seed": 1}, 0.0, lambda w: w, lambda w: np.nan)[1] != w


def natural_step(spec):
    """With g = (1, 2) and F = diag(2, 8)."""
    optimizer, curvature = make("numpy", spec, {"w": [0, 0]}), np.array([2.0, 8.0])
    optimizer.minimize(
        lambda p: (1 + p["w"] @ [1, 2], {"w": np.array([1.0, 2.0])}),
        divergence=lambda p: (curvature @ p["w"] ** 2 / 2, {"w": curvature * p["w"]}),
    )
    return optimizer.params["w"]


@pytest.mark.parametrize(
    ("options", "x", "c"),
    [
        ({"damping": 0}, [1 / 2, 1 / 4], 1 / 2),
        ({"damping": 2}, [1 / 4, 1 / 5], 13 / 40),
        ({"damping": 2, "damped_limit": False}, [1 / 4, 1 / 5], 89 / 400),
        ({"damping": 0, "cg_iterations": 1}, [1, 2], 17),
        ({"damping": 0, "cg_tolerance": 1}, [1, 2], 17),
        ({"damping": 0, "cg_iterations": 1, "eps": 10}, [0, 0], 1),
    ],
)
def test_a_natural_gradient(options, x, c):
    np.testing.assert_allclose(natural_step(TRPO | options), -np.sqrt(0.05 / c) * np.array(x))


def test_the_guards_of_tensorforce_0_6():
    x, spec = (
        5 / 35 * np.array([1, 2]),
        {"damping": 0, "cg_iterations": 1, "eps": 1, "eps_mode": "add"},
    )
    root = np.sqrt(x @ ([2, 8] * x) / 2)
    np.testing.assert_allclose(natural_step(TRPO | spec), -x / (root / (np.sqrt(0.05) + 1) + 1))


def test_the_search_keeps_the_divergence_within_its_limit():
    spec = TRPO | {"lr": 1, "damping": 0, "line_search": True}
    divergence = {"divergence": lambda p: (p["w"] ** 2 + p["w"] ** 4, {"w": 2 * p["w"]})}
    assert of_one_weight(spec, 0.0, lambda w: w, lambda w: 1.0, **divergence)[1] == pytest.approx(
        -0.5
    )


def test_the_divergence_is_needed_or_refused():
    with pytest.raises(SpecError, match=r"minimize\(.*divergence="):
        on_a_parabola(TRPO)
    with pytest.raises(SpecError, match="only natural_gradient"):
        on_a_parabola(FAR, divergence=abs)


def test_lbfgs_learns_from_the_step_that_a_search_has_left():
    spec = {"name": "lbfgs", "max_iter": 1, "line_search": True}
    steps = of_one_weight(spec, 0.25, lambda w: 4 * w * w, lambda w: 8 * w, calls=2)
    assert steps[1:] == (0, [0.25, -0.75, -0.25, 0, 0, *[0] * 10])
    assert on_a_parabola(spec | {"lr": 1, "clip_update": 0.5}, 0.75, calls=2)[1] == 0


def test_their_settings_can_be_written():
    optimizer = make("numpy", FAR | {"lr": 0.01, "sam": 0.1}, START)
    optimizer.hyperparams["sam.rho"] = 0.3
    optimizer.minimize(powers("numpy"), X, Y)
    assert (
        relative_error(optimizer.params, solved("numpy", FAR | {"lr": 0.01, "sam": 0.3}, 1), START)
        == 0
    )


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"name": "lbfgs", "clip_norm": 1}, "^clip_norm: cannot be combined with lbfgs"),
        ({"name": "lbfgs", "accumulate": 2}, "^accumulate"),
        (TRPO | {"decoupled_weight_decay": 0.1}, "^weight_decay"),
        (TRPO | {"layer_decay": {"rate": 0.5, "layers": "blocks.*"}}, "^layer_decay"),
        (TRPO | {"groups": [{"match": "b", "lr_scale": 2}]}, "can only freeze"),
        (FAR | {"groups": [{"match": "b", "rule": "lbfgs"}]}, "must be the spec's rule"),
        ({"name": "evolutionary", "sam": True}, "takes no gradient"),
        (FAR | {"line_search": True, "accumulate": 2}, "last batch alone"),
        ({"name": "asgd", "multi_step": {"steps": 2, "max_norm": 1}}, "max_norm"),
        (FAR | {"line_search": {"ratio": 0.5}}, "accept: ratio"),
        ({"name": "schedule_free_sgd", "line_search": True}, "own average"),
        (FAR | {"multi_step": {"steps": 2, "max_norm": 1}, "moving_average": True}, "max_norm"),
        (FAR | {"sam": True, "on_nonfinite": "ignore"}, "^on_nonfinite"),
        (FAR | {"subsample": True}, "either fraction or rows"),
        (FAR | {"multi_step": 0}, "^multi_step"),
    ],
)
def test_what_cannot_work_is_refused(spec, message):
    with pytest.raises(SpecError, match=message):
        Spec(spec)


def test_an_ensemble_is_refused():
    with pytest.raises(SpecError, match="sam works on one model"):
        optiframe.Optimizer(FAR | {"sam": True}, {"w": np.zeros((2, 3))}, members=2)
