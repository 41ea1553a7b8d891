"""`steps: auto` on each path of the step, as our own loops and the adapters give it a length."""

import pytest

import optiframe
from optiframe.params import Described, ParamInfo
from optiframe.state import run_length
from support import make, native, run

LINE = {"schedule": "linear", "peak": 1, "steps": "auto"}


def started(backend, spec):
    params = Described({"w": native(backend, 0)}, [ParamInfo.of_bare("w", ())])
    return optiframe.Optimizer(spec, params)


def test_a_second_run_starts_its_schedules_again_and_a_resume_goes_on(backend):
    spec = {"name": "sgd", "lr": LINE, "clip_value": LINE | {"unit": "tokens"}}
    optimizer, resumed = started(backend, spec), started("numpy", spec)
    optimizer.advance(tokens=2**31 + 5)
    run_length.begin(optimizer.driver.storage, "", {"updates": 2, "tokens": 9})
    assert run(optimizer, [{"w": 2}] * 2)["w"] == -1.5
    run_length.begin(optimizer.driver.storage, "", {"updates": 4, "tokens": 2**31})
    assert run(optimizer, [{"w": 2}] * 2)["w"] == -1.5 - 1.75

    resumed.load_state_dict(optimizer.state_dict(params=True))
    run_length.begin(resumed.driver.storage, "", {"updates": 4, "tokens": 2**31}, {"updates": 2})
    for each in (optimizer, resumed):
        each.advance(tokens=2**30)
        assert run(each, [{"w": 2}])["w"] == -3.25 - 0.5 * 0.5


@pytest.mark.filterwarnings("ignore:the run goes on under another spec")
def test_a_file_moves_between_auto_and_a_number():
    auto, written = (
        started("numpy", {"name": "sgd", "lr": LINE}),
        make("numpy", {"name": "sgd", "lr": LINE | {"steps": 4}}, {"w": 0}),
    )
    run(written, [{"w": 1}])
    auto.load_state_dict(written.state_dict(params=True))
    run_length.begin(auto.driver.storage, "", {"updates": 2}, {"updates": 1})
    assert run(auto, [{"w": 1}])["w"] == -1.5
    written.load_state_dict(auto.state_dict(params=True))
    assert run(written, [{"w": 1}])["w"] == -2


def test_a_resume_keeps_its_place_after_a_skip_unless_the_length_has_changed():
    optimizer = started("numpy", {"name": "sgd", "lr": LINE})
    storage = optimizer.driver.storage
    run_length.begin(storage, "", {"updates": 4})
    with pytest.warns(optiframe.OptiframeWarning, match="skipped"):
        run(optimizer, [{"w": 1}, {"w": float("nan")}])
    for length, done, rate in ((4, 2, 0.75), (10, 9, 0.1), (10, 5, 0.5)):
        run_length.begin(storage, "", {"updates": length}, {"updates": done})
        run(optimizer, [{"w": 1}])
        assert optimizer.metrics["lr"] == pytest.approx(rate)
