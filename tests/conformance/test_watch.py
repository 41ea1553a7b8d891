"""`watch`, the groups' rates and the name in a skip, against numbers worked out by hand."""

import numpy as np
import pytest

import optiframe
from optiframe import NonFiniteError
from support import make, run

HALVING = {"schedule": "exponential", "peak": 1, "rate": 0.5}
SPEC = {
    "name": "sgdw",
    "lr": HALVING,
    "weight_decay": {"value": 0.5, "exclude": ["head"]},
    "groups": [
        {"match": "head", "lr_scale": 2},
        {"match": "own", "lr": HALVING | {"rate": 0.25}, "weight_decay": 0},
        {"match": "fixed", "frozen": True},
    ],
}
START = {"body": [6, 8], "head": [0, 1], "own": 1, "fixed": [3, 4], "idle": 2}
GRADS = {"body": [0, 0], "head": [3, 4], "own": 4, "fixed": [1, 0], "idle": None}


def test_the_rows_hold_what_the_step_applied(backend):
    optimizer, unwatched = (make(backend, SPEC, START) for _ in range(2))
    run(optimizer, [GRADS])
    with optiframe.watch(optimizer) as rows:
        weights = run(optimizer, [GRADS])
    expected = {
        "body": (0.5, 0.5, 2, 0, 5, 1.25),
        "head": (1, 0, 2, 5, np.hypot(6, 7), 5),
        "own": (0.25, 0, 2, 4, 3, 1),
        "fixed": (0, 0, 0, 1, 5, 0),
        "idle": (0.5, 0.5, 0, None, 2, 0),
    }
    assert {row.name: row[1:] for row in rows} == {n: pytest.approx(x) for n, x in expected.items()}
    np.testing.assert_equal(weights, run(unwatched, [GRADS] * 2))
    assert not optimizer.driver.storage.observers

    rates = {"lr": 0.5, "groups[0].lr": 1, "groups[1].lr": 0.25, "groups[2].lr": 0}
    assert {key: optimizer.metrics[key] for key in rates} == pytest.approx(rates)
    optimizer.lr = 0.1  # That is for the next update.
    assert {key: optimizer.metrics[key] for key in rates} == pytest.approx(rates)


def test_the_rows_print_as_a_table_and_turn_into_scalars():
    optimizer = make("numpy", SPEC, START)
    with optiframe.watch(optimizer) as rows:
        run(optimizer, [GRADS])
        with pytest.raises(RuntimeError, match="read them after it"):
            rows[0]
    heads, _, body, *_, idle = map(str.split, str(rows).splitlines())
    assert heads == [
        "name",
        "lr",
        "weight_decay",
        "count",
        "grad_norm",
        "weight_norm",
        "update_norm",
    ]
    assert (body, idle[4]) == (["body", "1", "0.5", "1", "0", "10", "5"], "-")
    scalars = rows.scalars()
    assert scalars["update_norm/head"] == rows["head"].update_norm == 10
    assert len(scalars) == 5 * 6 - 1 and "grad_norm/idle" not in scalars


def test_each_member_has_its_numbers(backend):
    optimizer = make(backend, "sgd", {"w": [[3, 4], [0, 1]]}, members=2)
    optimizer.hyperparams["lr"] = [1, 2]
    with optiframe.watch(optimizer) as rows:
        optimizer.step({"w": np.array([[0.0, 2], [3, 4]])}, active=[True, False])
    np.testing.assert_allclose(rows["w"][1:], [[1, 2], [0, 0], [1, 0], [2, 5], [5, 1], [2, 0]])
    assert rows.scalars()["grad_norm/w/1"] == 5


FINE = {"a": [1, 1], "b": [1, 1], "c": 1}
BAD = {"a": [1, 1], "b": [1, np.inf], "c": np.nan}


def test_a_skip_names_the_first_tensor_that_is_not_finite(backend):
    optimizer = make(backend, {"name": "sgd", "on_nonfinite": "raise"}, FINE)
    with pytest.raises(NonFiniteError, match=r"the first tensor that is not finite is b$"):
        run(optimizer, [BAD])
