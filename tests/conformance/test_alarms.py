"""A run that does not train says so."""

import warnings

import numpy as np
import pytest

from optiframe import NonFiniteError, OptiframeWarning
from support import make, run

pytestmark = pytest.mark.filterwarnings("ignore:skipped an update")
GOOD, BAD = {"w": 1}, {"w": np.nan}


def test_so_many_skips_in_a_row_are_an_error(backend):
    optimizer = make(backend, {"name": "sgd", "lr": 1, "max_skips": 4}, {"w": 0})
    run(optimizer, [GOOD, BAD, BAD, BAD, GOOD, BAD, BAD, BAD])
    with pytest.raises(NonFiniteError, match=r"last 4 updates.*max_skips: 4"):
        run(optimizer, [BAD])
    assert optimizer.metrics["skipped"] == 7
    assert run(optimizer, [GOOD, BAD])["w"] == -3


def test_the_default_is_a_hundred_updates_and_not_calls(backend):
    optimizer = make(backend, {"name": "sgd", "accumulate": 2}, {"w": 0})
    run(optimizer, [BAD] * 199)
    with pytest.raises(NonFiniteError):
        run(optimizer, [BAD])


def test_the_skips_go_on_counting_after_a_load(backend):
    source, optimizer = (
        make(x, {"name": "sgd", "max_skips": 4}, {"w": 0}) for x in ("numpy", backend)
    )
    run(source, [BAD] * 3)
    optimizer.load_state_dict(source.state_dict())
    with pytest.raises(NonFiniteError):
        run(optimizer, [BAD])


def test_one_bad_member_is_named_and_does_not_stop_the_others(backend):
    optimizer = make(backend, {"name": "sgd", "lr": 1, "max_skips": 3}, {"w": [0, 0]}, members=2)
    with pytest.warns(OptiframeWarning) as caught:
        assert run(optimizer, [{"w": [1, np.nan]}] * 10)["w"].tolist() == [-10, 0]
    assert sum("the members [1] skipped" in str(x.message) for x in caught) == 1
    with pytest.raises(NonFiniteError):
        run(optimizer, [{"w": [np.nan, np.nan]}] * 3)


def test_a_warm_up_that_nobody_advances_is_heard_of_at_once(backend):
    lr = {"schedule": "constant", "peak": 1, "warmup_steps": 2, "unit": "epochs"}
    forgotten, promised = (make(backend, {"name": "sgd", "lr": lr}, {"w": 0}) for _ in range(2))
    with pytest.warns(OptiframeWarning, match=r"the rate is still 0.*advance\(epochs="):
        run(forgotten, [GOOD] * 3)
    with warnings.catch_warnings():
        warnings.simplefilter("error", OptiframeWarning)
        promised.advance(epochs=0)
        run(promised, [GOOD] * 6)
