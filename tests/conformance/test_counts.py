"""What follows a parameter's own count, and what follows the run's."""

import numpy as np
import pytest

import optiframe
import support
from optiframe.rules import RULES
from support import make, run, to_numpy
from support.problem import GRADIENT_RULES, draw, flat

STAGES = {
    "debiased": {"moving_average": {"init": "zero", "debias": True, "decay": 0.7}},
    "equal": {"moving_average": {"equal_weight": True, "start_step": 1}},
    "dynamic": {"moving_average": {"dynamic_decay": True, "init": "first"}},
    "restarting": {"lookahead": {"period": 3, "reset_state": True}, "accumulate": 2},
}
LATE = {name: {"name": name} for name in GRADIENT_RULES} | {
    name: {"name": "nadam", **stages} for name, stages in STAGES.items()
}
LATE["sgd"] |= {"momentum": 0.9, "dampening": 0.5}
LATE["adagrad"] |= {"lr_decay": 0.5}
LATE["soap"] |= {"precondition_frequency": 4, "eps": 1e-3}


@pytest.mark.parametrize(
    "case", [x for x in GRADIENT_RULES if x != "prodigy"]
)  # It has one estimate.
def test_every_rule_gives_a_late_parameter_a_fresh_run(case):
    check_late_parameter("numpy", case)


@pytest.mark.parametrize("case", ["radam", "soap", "schedule_free_adamw", *STAGES])
def test_every_backend_gives_a_late_parameter_a_fresh_run(backend, case):
    check_late_parameter(backend, case)


def check_late_parameter(backend, case):
    spec, (start, grads) = LATE[case] | {"lr": 0.1}, draw(6, {"early": (), "late": (3, 2)})
    optimizer, fresh = (
        make(backend, spec, start | {"late": np.ones((3, 2))}),
        make("numpy", spec, start),
    )
    run(optimizer, [grad | {"late": None} for grad in grads])  # Whole lookahead periods.
    optimizer.params = to_numpy(optimizer.params) | {"late": start["late"]}
    np.testing.assert_allclose(run(optimizer, grads)["late"], run(fresh, grads)["late"], atol=1e-10)
    if optimizer.driver.plan.has_average:
        np.testing.assert_allclose(
            to_numpy(optimizer.average)["late"], fresh.average["late"], atol=1e-10
        )


def after(backend, spec, updates, **options):
    """An optimizer whose weight `old` has had so many updates, and whose `new` has had none."""
    source = make("numpy", spec, {"old": 0, "new": 0})
    run(source, [{"old": 0}] * min(updates, 20))
    state, optimizer = source.state_dict(), make(backend, spec, {"old": 0, "new": 0}, **options)
    state["counters"]["step"] = state["params"]["old"]["counts"]["step"] = updates
    optimizer.load_state_dict(state)
    return optimizer


@pytest.mark.parametrize(("count", "expected"), [("per_parameter", -1.0), ("shared", -5.39)])
def test_adam_on_a_weight_that_joins_after_3000_updates(backend, count, expected):
    optimizer = after(backend, {"name": "adam", "lr": 0.1, "count": count}, 3000)
    assert run(optimizer, [{"old": 1, "new": 1}] * 10)["new"] == pytest.approx(expected, abs=5e-3)


def test_schedule_free_on_a_weight_that_joins_after_10000_updates(backend):
    optimizer = after(backend, {"name": "schedule_free_adamw", "lr": 0.01}, 10_000)
    for _ in range(500):
        optimizer.step({name: x - 1 for name, x in to_numpy(optimizer.params).items()})
    assert to_numpy(optimizer.average)["new"] == pytest.approx(1.09, abs=5e-3)


def test_a_shared_count_carries_on_without_a_gradient(backend):
    """Keras's Nadam keeps one product of momenta, so a zero gradient is like none until then."""
    spec = {"name": "nadam", "lr": 0.1, "count": "shared"}
    results = [
        run(make(name, spec, {"a": 0, "b": 0}), [{"a": 1, "b": idle}] * 3 + [{"a": 1, "b": 1}])
        for name, idle in ((backend, None), ("numpy", 0))
    ]
    np.testing.assert_allclose(*map(flat, results), atol=1e-14)


def test_schedules_lookahead_and_accumulation_follow_the_run(backend):
    rate = {"schedule": "exponential", "peak": 8, "rate": 0.5}
    spec = {"name": "sgd", "lr": rate, "lookahead": {"period": 2}, "accumulate": 2}
    grads = [{"a": 1, "b": None}] * 3 + [{"a": 1, "b": 1}]
    # b is in one call of the second update: rate 4, half a gradient, and then a sync.
    assert run(make(backend, spec, {"a": 0, "b": 0}), grads) == {"a": -6, "b": -1}


RATES = {
    "cosine": {"schedule": "cosine", "steps": 4 * 10**9, "warmup_steps": 3 * 10**9},
    "restarts": {"schedule": "cosine_restarts", "period": 1001, "warmup_steps": 7},
    "cycle": {"schedule": "polynomial", "steps": 2**24 + 1, "cycle": True, "offset": 2},
    "staircase": {"schedule": "step", "gamma": 0.01, "period": 2**24 + 1, "mode": "additive"},
    "long": {"schedule": "inverse_time", "rate": 1, "period": 3 * 10**9},
}
RATES = {name: rate | {"peak": 1} for name, rate in RATES.items()}
EDGES = [2**24 + 1, 2**31 + 1, 3 * 10**9 + 1]
RATES["piecewise"] = {"schedule": "piecewise", "boundaries": EDGES, "values": [1, 2, 3, 4]}
RATES["sequence"] = {
    "schedule": "sequence",
    "boundaries": [2**31 + 1],
    "of": [1, {"schedule": "linear", "peak": 2, "steps": 4}],
}


@pytest.mark.parametrize("name", RATES)
def test_schedules_over_billions_of_tokens_in_32_bits(backend, name):
    spec, count = {"name": "sgd", "lr": RATES[name] | {"unit": "tokens"}}, 0
    with support.precision(32):
        pair = [make(each, spec, {"w": 0}, "float32") for each in (backend, "numpy")]
        for target in (edge + shift for edge in EDGES for shift in (-1, 0, 1)):
            for optimizer in pair:
                optimizer.advance(tokens=target - count)
                run(optimizer, [{"w": 0}])
            count, rates = target, [optimizer.metrics["lr"] for optimizer in pair]
            assert rates[0] == pytest.approx(rates[1], abs=2e-6), target


@pytest.mark.parametrize(
    ("updates", "count"),
    [(2**24, "per_parameter"), (2**31 - 4, "per_parameter"), (2**33, "shared")],
)
def test_billions_of_updates_in_32_bits(backend, updates, count):
    rate = {"schedule": "cosine_restarts", "peak": 0.1, "period": 7}
    spec = {"name": "adam", "lr": rate, "lookahead": {"period": 3}, "count": count}
    grads = [{"old": g, "new": 1} for g in range(1, 9)]
    with support.precision(32):
        optimizer = after(backend, spec, updates, dtype="float32")
        expected = run(after("numpy", spec, updates), grads)
        np.testing.assert_allclose(flat(run(optimizer, grads)), flat(expected), 1e-4)
        assert (
            optimizer.metrics["step"] == optimizer.state_dict()["counters"]["step"] == updates + 8
        )


@pytest.fixture
def counting_rule():
    """Its carried scalar has the name of the chain's own tally."""

    @optiframe.register_rule("counting")
    class Counting(optiframe.Rule, frozen=True):
        carried = {"step": 10.0}  # noqa: RUF012

        stride: int = 1

        def scalars(self, xp, t, lr, carried):
            return {"step": carried["step"] + self.stride, "first": t}

        def update(self, xp, p, g, s, k):
            return g * k["step"] * k["first"], {}

    yield
    del RULES["counting"]


def test_a_rule_may_carry_a_scalar_with_the_name_of_a_tally(backend, counting_rule):
    spec = optiframe.Spec(optiframe.Spec({"name": "counting", "stride": 5}).to_dict())
    optimizer, resumed = (make(backend, spec, {"w": 0}) for _ in range(2))
    run(optimizer, [{"w": 1}])
    resumed.load_state_dict(optimizer.state_dict(params=True))
    assert run(resumed, [{"w": 1}])["w"] == 15 + 20 * 2
