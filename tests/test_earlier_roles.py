"""State goes on under the roles and layouts that it was saved with."""

import copy
import warnings

import numpy as np
import pytest

import optiframe
import support
from support import earlier_roles, release

pytestmark = pytest.mark.long

RESULTS = earlier_roles.results()
EARLIER = "had other roles or layouts than today"
MARKED = ["portable.safetensors", "torch.pt", "optax.msgpack", "optax-orbax", "keras3.keras"]
MARKED += ["keras2.h5", "keras3-checkpoint", "keras2-checkpoint", "approximator.safetensors"]
"""One for each way in which saved state tells its roles."""


def ends_as(case, run, expected):
    np.testing.assert_allclose(case.result(run), expected, rtol=0, atol=case.tolerance)


def counted(said):
    return sum(EARLIER in str(warning.message) for warning in said)


@pytest.mark.parametrize("name", RESULTS)
def test_a_run_ends_where_the_release_took_it_and_says_so_once(name, tmp_path):
    case = earlier_roles.RUNS[name]
    with earlier_roles.precision(case):
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            run = case.load(earlier_roles.FOLDER / name)
            case.train(run, 2)
        assert counted(said) == 1
        case.save(run, tmp_path / name)  # It stays under them when it is saved again.
        with pytest.warns(optiframe.OptiframeWarning, match=EARLIER):
            run = case.load(tmp_path / name)
            case.train(run, release.AFTER - 2)
        ends_as(case, run, RESULTS[name])


@pytest.mark.filterwarnings(f"ignore:.*{EARLIER}")
@pytest.mark.parametrize("name", earlier_roles.SAVED_AGAIN)
def test_a_run_that_the_second_release_saved_again_ends_there_too(name):
    source, case = earlier_roles.SAVED_AGAIN[name]
    with earlier_roles.precision(case):
        run = case.load(earlier_roles.SECOND_FOLDER / name)
        case.train(run, release.AFTER - earlier_roles.BETWEEN)
        ends_as(case, run, RESULTS[source])


@pytest.mark.parametrize("name", MARKED)
def test_a_new_run_ends_elsewhere_and_keeps_todays_roles_when_saved(name, tmp_path):
    case = earlier_roles.RUNS[name]
    with earlier_roles.precision(case), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        run = case.start()
        case.train(run, release.BEFORE)
        case.save(run, tmp_path / name)
        case.train(run, release.AFTER)
        end, run = case.result(run), case.load(tmp_path / name)
        case.train(run, release.AFTER)
        ends_as(case, run, end)
    assert counted(said) == 0
    assert np.abs(end - RESULTS[name]).max() > 1e-3


@pytest.mark.filterwarnings(f"ignore:.*{EARLIER}")
def test_an_optimizer_that_has_stepped_changes_to_them_and_back(framework, float64):
    name = "portable.safetensors" if framework == "keras" else "portable-factored.safetensors"
    recorded = earlier_roles.RUNS[name]
    case = release.Portable(**vars(recorded) | {"needs": framework})
    run = case.start()
    case.train(run, 2)
    today = run.state_dict(params=True)
    case.train(run, 2)
    end = case.result(run)

    run.load(earlier_roles.FOLDER / name)
    for each in (copy.deepcopy(run), run):
        case.train(each, release.AFTER)
        ends_as(case, each, RESULTS[name])
    run.load_state_dict(today)
    case.train(run, 2)
    ends_as(case, run, end)


def test_keras_refuses_to_change_under_a_compiled_step():
    case = earlier_roles.RUNS["keras3.keras"]
    with support.precision(32):
        with pytest.warns(optiframe.OptiframeWarning, match=EARLIER):
            saved = case.load(earlier_roles.FOLDER / "keras3.keras").optimizer.variables
        model = case.start()
        case.train(model, 1)
        before = [x.numpy() for x in model.optimizer.variables]
        with pytest.raises(optiframe.CheckpointError, match=r"q_proj/kernel.*a new optimizer"):
            model.optimizer.set_weights([x.numpy() for x in saved])
        np.testing.assert_equal([x.numpy() for x in model.optimizer.variables], before)


def test_keras_keeps_its_roles_and_state_when_it_is_given_anothers(tmp_path):
    case = earlier_roles.RUNS["keras3.keras"]
    with support.precision(32), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        model, twin, stock = case.start(), case.start(), case.start()
        stock.compile("adam", "mse")
        stock.optimizer.build(stock.trainable_variables)
        stock.save_weights(tmp_path / "stock.weights.h5")
        model.optimizer.build(model.trainable_variables)
        model.load_weights(tmp_path / "stock.weights.h5", skip_mismatch=True)
        for each in (model, twin):
            case.train(each, 2)
        ends_as(case, model, case.result(twin))
    assert counted(said) == 0


def test_a_warning_that_is_an_error_changes_nothing_and_the_specs_roles_wait():
    recorded, path = earlier_roles.RUNS["portable.safetensors"], "portable.safetensors"
    said = {"parameters": [{"match": "head/kernel", "role": "other"}]}
    case = release.Portable(**vars(recorded) | {"spec": recorded.spec | said})
    run = case.start()
    case.train(run, 2)
    before = run.state_dict(params=True)
    with warnings.catch_warnings(), pytest.raises(optiframe.OptiframeWarning):
        warnings.filterwarnings("error", f".*{EARLIER}")
        run.load(earlier_roles.FOLDER / path)
    np.testing.assert_equal(run.state_dict(params=True), before)
    with pytest.warns(optiframe.OptiframeWarning, match=f"head/kernel {EARLIER}"):
        run.load(earlier_roles.FOLDER / path)
    case.train(run, release.AFTER)
    ends_as(case, run, RESULTS[path])
