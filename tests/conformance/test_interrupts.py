"""An interrupt or another thread loses nothing, in a step, a load or `averaged()`."""

import threading

import numpy as np
import pytest

from optiframe.state import life
from support import interrupting, make, run, to_numpy

SPEC = {"name": "sgd", "lr": 1, "momentum": 0.5, "lookahead": {"period": 1, "step_size": 1}}
SPEC |= {"moving_average": {"decay": 0.5}}
START, GRADS = {"w": np.zeros(3), "v": np.zeros((2, 2))}, {"w": np.ones(3), "v": np.ones((2, 2))}


def observed(optimizer):
    saved = optimizer.state_dict(params=True)
    kept = ("value", "slots", "counts", "weight_sample")
    params = {name: [x[key] for key in kept] for name, x in saved["params"].items()}
    return repr([saved["counters"], saved["written_lr"], params])


def places(backend, action):
    """Every line near the end, where the writing is, and some of the earlier ones."""
    count, tries = interrupting.lines_of(action), 40 if backend in ("keras", "jax") else 150
    spread = np.linspace(1, count, tries, dtype=int)
    return sorted({*spread.tolist(), *range(max(count - tries // 2, 1), count)})


@pytest.mark.parametrize(
    "more", [{}, {"accumulate": 2}, {"name": "lars"}, {"centralize": True}], ids=str
)
@pytest.mark.filterwarnings("ignore:centralize")
def test_a_step_happens_wholly_or_not_at_all(backend, more):
    if more and backend != "torch":
        pytest.skip("Only torch takes other paths for other specs.")
    optimizer, reference = (make(backend, SPEC | more, START) for _ in range(2))

    def step():  # The common API defers signals, and a native torch optimizer need not.
        if backend == "torch":
            optimizer.native.step(grads=optimizer.driver.gradients(GRADS))
        else:
            optimizer.step(GRADS)

    for each in (optimizer, reference):
        run(each, [GRADS] * 4)
    lines = places(backend, step)
    run(reference, [GRADS])
    outcomes = set()
    for line in lines:
        before = observed(optimizer)
        interrupting.at_line(line, step)
        outcomes.add(has_happened := observed(optimizer) != before)
        run(reference, [GRADS] * has_happened)
        assert observed(optimizer) == observed(reference), line
    assert outcomes == {False, True}


def test_a_load_happens_wholly_or_not_at_all(backend):
    source, optimizer = make("numpy", SPEC, START), make(backend, SPEC, START)
    source.lr = 0.5
    run(source, [GRADS] * 3), run(optimizer, [GRADS])
    old, new = optimizer.state_dict(params=True), source.state_dict(params=True)
    before = observed(optimizer)
    lines = places(backend, lambda: optimizer.load_state_dict(new))
    after, outcomes = observed(optimizer), set()
    for line in lines[::3]:
        optimizer.load_state_dict(old)
        interrupting.at_line(line, lambda: optimizer.load_state_dict(new))
        outcomes.add(observed(optimizer))
    assert outcomes == {before, after}


def test_the_training_weights_come_back_and_stepping_works(backend):
    optimizer = make(backend, SPEC, START)
    run(optimizer, [GRADS] * 2)

    def evaluate():
        with optimizer.averaged():
            pass

    before = observed(optimizer)
    for line in places(backend, evaluate):
        interrupting.at_line(line, evaluate)
        assert observed(optimizer) == before, line
    assert run(optimizer, [GRADS])["w"][0] == -4.25


def test_weights_that_are_set_inside_are_an_error_and_the_training_weights_stay(backend):
    optimizer = make(backend, SPEC, START)
    run(optimizer, [GRADS])
    storage = optimizer.driver.storage
    with optimizer.averaged(), pytest.raises(RuntimeError, match="inside"):
        optimizer.params = GRADS
    with pytest.raises(RuntimeError, match="w changed inside"), optimizer.averaged():
        names = [info.name for info in storage.plan.infos]  # As a host's load would.
        storage.write_params(
            [x + (n == "w") for n, x in zip(names, life.weights(storage), strict=True)]
        )
    assert to_numpy(optimizer.params)["w"][0] == -1


def test_a_step_waits_for_another_thread_to_leave_averaged(backend):
    optimizer = make(backend, SPEC, START)
    run(optimizer, [GRADS])
    trainer = threading.Thread(target=optimizer.step, args=(GRADS,))
    with optimizer.averaged():
        trainer.start()
        trainer.join(0.05)
        assert trainer.is_alive() and to_numpy(optimizer.params)["w"][0] == -0.5
    trainer.join()
    assert to_numpy(optimizer.params)["w"][0] == -2.5


def test_no_update_is_lost_while_another_thread_evaluates(backend):
    optimizer = make(backend, {"name": "sgd", "lr": 1, "moving_average": True}, START)
    trainer = threading.Thread(target=lambda: [optimizer.step(GRADS) for _ in range(300)])
    trainer.start()
    while trainer.is_alive():
        with optimizer.averaged():
            pass
        trainer.join(1e-4)
    assert to_numpy(optimizer.params)["w"][0] == -300


def test_a_step_that_would_wait_for_ever_gives_up(monkeypatch):
    monkeypatch.setattr(life, "_WAIT_SECONDS", 0.01)
    optimizer, errors = make("numpy", SPEC, START), []

    def step():
        with pytest.raises(RuntimeError, match="another thread") as caught:
            optimizer.step(GRADS)
        errors.append(caught.value)

    with optimizer.averaged():
        (trainer := threading.Thread(target=step)).start()
        trainer.join()
    assert errors
