"""Weights that are set from outside between two updates. The values follow from the definitions."""

import numpy as np
import pytest

import optiframe
from support import make, run, to_numpy

SGD = {"name": "sgd", "lr": 0.1}
MOVERS = {
    "lookahead": SGD | {"lookahead": True},
    "ranger": {"name": "ranger", "lr": 0.1},
    "schedule-free": {"name": "schedule_free_sgd", "lr": 0.1},
    "ftrl": {"name": "ftrl", "lr": 0.1, "l1": 0.5, "l2": 0.1, "beta": 0.3},
    "cocob": {"name": "cocob"},
    "overwriting average": SGD | {"moving_average": {"overwrite_every": 6}},
    "prodigy": {"name": "prodigy", "d0": 1e-4},
}
ONES = {"w": np.ones((5, 7))}


def full(value):
    return {"w": np.full((5, 7), float(value))}


def replaced(backend, spec, steps=5, **options):
    optimizer = make(backend, spec, ONES, **options)
    run(optimizer, [ONES] * steps)
    optimizer.params = full(10)
    return optimizer


@pytest.mark.parametrize("spec", MOVERS.values(), ids=MOVERS)
def test_they_are_not_pulled_back_and_go_on_as_after_resync(backend, spec):
    optimizer, resynced = replaced(backend, spec), replaced("numpy", spec)
    resynced.resync()
    assert np.all(np.abs(run(optimizer, [ONES])["w"] - 9.9) < 0.1)
    run(resynced, [ONES])
    np.testing.assert_allclose(run(optimizer, [ONES] * 7)["w"], run(resynced, [ONES] * 7)["w"])


def test_ftrl_steps_from_them_as_adagrad_would(backend):
    optimizer = replaced(backend, {"name": "ftrl", "lr": 0.1})
    np.testing.assert_allclose(run(optimizer, [ONES])["w"], 10 - 0.1 / np.sqrt(6.1))


def test_cocob_bets_as_in_a_new_run(backend):
    fresh = make("numpy", "cocob", full(10))
    found = run(replaced(backend, "cocob"), [ONES] * 3)
    np.testing.assert_allclose(found["w"], run(fresh, [ONES] * 3)["w"])


@pytest.mark.parametrize("name", ["schedule_free_sgd", "asgd"])
def test_a_rules_own_average_is_the_new_weights(backend, name):
    optimizer = replaced(backend, {"name": name, "lr": 0.1})
    with optimizer.averaged():
        np.testing.assert_array_equal(to_numpy(optimizer.params)["w"], 10)


def test_the_moving_average_keeps_its_history(backend):
    spec = SGD | {"lookahead": True, "moving_average": {"decay": 0.5}}
    optimizer = replaced(backend, spec, steps=1)
    run(optimizer, [ONES])
    np.testing.assert_allclose(to_numpy(optimizer.average)["w"], (0.95 + 9.9) / 2)


def test_weights_from_a_few_updates_earlier_count_as_replaced(backend):
    """Just after a jump of lookahead, which is the largest step there is."""
    optimizer = make(backend, MOVERS["lookahead"], ONES)
    best = run(optimizer, [ONES] * 6)
    run(optimizer, [ONES] * 6)
    optimizer.params = best
    np.testing.assert_allclose(run(optimizer, [ONES] * 6)["w"], 0.4)


@pytest.mark.parametrize(
    "project",
    [
        lambda w: np.clip(w, -0.3, 0.3),
        lambda w: w / np.linalg.norm(w, axis=1, keepdims=True),
        lambda w: 0.99 * w,
        lambda w: w + 0.01,
    ],
    ids=["clamp", "unit rows", "decay", "drift"],
)
@pytest.mark.parametrize("lr", [0.1, 1e-4])
def test_edited_weights_go_on_as_lookahead_and_the_average_are_defined(backend, project, lr):
    rng = np.random.default_rng(0)
    w = slow = average = rng.normal(size=(5, 7))
    spec = SGD | {"lr": lr, "lookahead": {"period": 3}, "moving_average": {"decay": 0.5}}
    optimizer, drift = make(backend, spec, {"w": w}), rng.normal(size=w.shape)
    for count in range(1, 20):
        grad = drift + rng.normal(size=w.shape)
        w = w - lr * grad
        if count % 3 == 0:
            w = slow = (slow + w) / 2
        w, average = project(w), (average + w) / 2
        optimizer.params = {"w": project(run(optimizer, [{"w": grad}])["w"])}
    np.testing.assert_allclose(to_numpy(optimizer.params)["w"], w, atol=1e-12)
    np.testing.assert_allclose(to_numpy(optimizer.average)["w"], average, atol=1e-12)


def test_weights_that_are_set_before_every_update_are_not_taken_for_edited(backend):
    optimizer = make(backend, SGD | {"lookahead": {"period": 2}}, ONES)
    found = []
    for value in (1, 3, 5, 7):
        optimizer.params = full(value)
        found.append(run(optimizer, [ONES])["w"][0, 0])
    np.testing.assert_allclose(found, [0.9, 2.95, 4.9, 6.95])


def test_a_table_of_which_only_the_first_rows_are_used_is_seen_to_be_restored(backend):
    grads = {"w": np.zeros((10_000, 8))}
    grads["w"][:100] = 1
    optimizer = make(backend, MOVERS["lookahead"], {"w": np.zeros((10_000, 8))})
    best = run(optimizer, [grads] * 6)
    run(optimizer, [grads] * 17)
    optimizer.params = best
    np.testing.assert_allclose(run(optimizer, [grads])["w"][:100], -0.35)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_old_remainders_do_not_move_new_weights(narrow_backend, dtype):
    rng = np.random.default_rng(0)
    grads = [{"w": rng.normal(size=(5, 7))} for _ in range(30)]
    optimizer = make(narrow_backend, {"name": "sgd", "lr": 2**-10}, ONES, dtype)
    run(optimizer, grads)
    optimizer.params = full(3)
    fresh = make(narrow_backend, {"name": "sgd", "lr": 2**-10}, full(3), dtype)
    np.testing.assert_array_equal(run(optimizer, grads)["w"], run(fresh, grads)["w"])
    ours, theirs = (x.state_dict()["params"]["w"]["slots"] for x in (optimizer, fresh))
    np.testing.assert_array_equal(ours["weight_remainder"], theirs["weight_remainder"])


def test_only_the_member_and_the_tensor_that_were_replaced_start_again(backend):
    start = {"w": np.ones((2, 3)), "v": np.ones((2, 3))}
    optimizer = make(backend, MOVERS["lookahead"], start, members=2)
    found = run(optimizer, [start] * 5)
    found["w"][1] = 10
    optimizer.params = found
    found = run(optimizer, [start])
    np.testing.assert_allclose([found["w"][:, 0], found["v"][:, 0]], [[0.7, 9.95], [0.7, 0.7]])


@pytest.mark.filterwarnings("ignore:skipped an update")
def test_a_skipped_update_does_not_hide_them(backend):
    optimizer = replaced(backend, MOVERS["lookahead"])
    np.testing.assert_allclose(run(optimizer, [full(np.nan), ONES])["w"], 9.95)


@pytest.mark.parametrize("weights_first", [True, False])
def test_loading_weights_and_state_in_either_order_changes_nothing(backend, weights_first):
    source, optimizer = (make(x, MOVERS["lookahead"], ONES) for x in ("numpy", backend))
    weights, state = run(source, [ONES] * 5), source.state_dict()
    run(optimizer, [full(-30)])
    if weights_first:
        optimizer.params = weights
    optimizer.load_state_dict(state)
    if not weights_first:
        optimizer.params = weights
    np.testing.assert_allclose(run(optimizer, [ONES])["w"], 0.7)


def test_a_state_that_is_loaded_beside_other_weights_follows_those(backend):
    source, optimizer = (
        make("numpy", MOVERS["lookahead"], ONES),
        make(backend, MOVERS["lookahead"], full(10)),
    )
    run(source, [ONES] * 5)
    optimizer.load_state_dict(source.state_dict())
    np.testing.assert_allclose(run(optimizer, [ONES])["w"], 9.95)


def test_a_load_that_transposes_the_weights_is_no_replacement(backend):
    w = np.arange(35.0).reshape(5, 7)
    source = make("numpy", MOVERS["lookahead"], {"w": w})
    optimizer = make(backend, MOVERS["lookahead"], {"v": run(source, [ONES] * 5)["w"].T})
    optimizer.load_state_dict(source.state_dict(), names={"w": ("v", (1, 0))})
    np.testing.assert_allclose(run(optimizer, [{"v": np.ones((7, 5))}])["v"], w.T - 0.3)


@pytest.mark.parametrize("spec", ["adamw", {"name": "adam", "moving_average": True}, "muon"])
def test_a_spec_that_moves_no_weight_by_a_copy_keeps_no_sample(spec):
    optimizer = optiframe.Optimizer(spec, ONES)
    assert "weight_sample" not in optimizer.state_dict()["params"]["w"]
    assert "weight_sample" in optiframe.Optimizer("ranger", ONES).state_dict()["params"]["w"]


def test_a_member_that_sat_out_is_not_taken_for_replaced(backend):
    spec = SGD | {"lookahead": {"period": 5}, "on_nonfinite": "ignore"}
    ones = {"w": np.ones((2, 3))}
    optimizer = make(backend, spec, ones, members=2)
    run(optimizer, [ones] * 2)
    optimizer.step(ones, active=[True, False])
    np.testing.assert_allclose(run(optimizer, [ones] * 18)["w"][:, 0], [-0.1, 0], atol=1e-12)
