"""16-bit weights. With their remainders they take the float32 run's path, and are its rounding."""

import copy
import pickle
import sys

import ml_dtypes
import numpy as np
import pytest

import optiframe
from support import BACKENDS, make, native, run, to_numpy
from support.problem import FULL_CHAIN, SHAPES, draw

pytestmark = pytest.mark.filterwarnings("ignore:skipped an update")
HALVES = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16}
CHAIN = {"name": "adamw", **FULL_CHAIN, "lr": 1e-3}
NEAREST = {"precision": {"weights": "nearest"}}
SMALL_STEPS = {"name": "sgd", "lr": 2**-10}
"""From 1.5, four steps are half of the way to the next bfloat16, 1.5 - 2**-7."""


@pytest.fixture
def backend(narrow_backend):
    return narrow_backend


def problem(steps, shapes=SHAPES):
    """Values that are exact in both dtypes."""
    start, grads = draw(steps, shapes)
    start, *grads = (
        {name: np.clip(np.round(x * 32) / 32, -4, 4) for name, x in each.items()}
        for each in (start, *grads)
    )
    return start, grads


def assert_rounded(result, wide, dtype="bfloat16"):
    for name, value in to_numpy(wide).items():
        np.testing.assert_array_equal(to_numpy(result)[name], value.astype(HALVES[dtype]), name)


def assert_same_average(narrow, wide):
    for name, value in to_numpy(wide.average).items():
        np.testing.assert_allclose(to_numpy(narrow.average)[name], value, rtol=1e-6, atol=1e-7)


def after_small_steps(backend, steps, spec=SMALL_STEPS, dtype="bfloat16"):
    optimizer = make(backend, spec, {"w": [1.5]}, dtype)
    run(optimizer, [{"w": [1]}] * steps)
    return optimizer


def steps_until_it_moves(optimizer):
    start = to_numpy(optimizer.params)["w"]
    return next(n for n in range(1, 20) if run(optimizer, [{"w": [1]}])["w"] != start)


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.long)])
def test_a_weight_is_the_float32_runs_rounded(backend, dtype):
    start, grads = problem(60)
    grads[7]["w"][0, 0], grads[20]["b"] = np.inf, None
    narrow, wide = (make(backend, CHAIN, start, each) for each in (dtype, "float32"))
    assert_rounded(run(narrow, grads), run(wide, grads), dtype)
    assert np.mean(to_numpy(narrow.params)["w"] != start["w"]) > 0.5
    assert_same_average(narrow, wide)


@pytest.mark.parametrize(
    "spec",
    [
        {"name": "lamb", "lr": 1e-3, "moving_average": {"decay": 0.5, "overwrite_every": 7}},
        {"name": "muon", "lr": 1e-3, "ns_steps": 1, "moving_average": True},
        {"name": "schedule_free_adamw", "lr": 1e-3},
    ],
    ids=lambda spec: spec["name"],
)
@pytest.mark.long
def test_rules_that_read_the_weight_read_its_remainder(backend, spec):
    start, grads = problem(30)
    narrow, wide = (make(backend, spec, start, each) for each in ("bfloat16", "float32"))
    assert_rounded(run(narrow, grads), run(wide, grads))
    assert_same_average(narrow, wide)


def test_members_keep_their_own_remainders(backend):
    optimizer = make(backend, SMALL_STEPS, {"w": [[1.5]] * 4}, "bfloat16", members=4)
    for _ in range(4):
        optimizer.step({"w": np.ones((4, 1))}, active=[True, True, False, False])
    optimizer.copy_member(0, 2)
    optimizer.reset(idx=1)
    moved = run(optimizer, [{"w": np.ones((4, 1))}])["w"] < 1.5
    assert moved.ravel().tolist() == [True, True, True, False]


def test_nearest_loses_small_steps_and_keeps_no_remainder(backend):
    spec = SMALL_STEPS | NEAREST | {"moving_average": {"decay": 0}}
    optimizer = after_small_steps(backend, 16, spec)
    assert to_numpy(optimizer.params)["w"] == to_numpy(optimizer.average)["w"] == 1.5
    assert list(optimizer.state_dict()["params"]["w"]["slots"]) == ["average"]
    assert run(optimizer, [{"w": [5]}])["w"] == 1.5 - 2**-7


def test_the_remainder_has_two_bytes_and_only_16_bit_weights_have_one(backend):
    narrow, wide = (after_small_steps(backend, 1, dtype=x) for x in ("bfloat16", "float32"))
    remainder = narrow.state_dict()["params"]["w"]["slots"]["weight_remainder"]
    assert (remainder.dtype, remainder.tolist()) == (np.int16, [-(2**16) // 8])
    assert wide.state_dict()["params"]["w"]["slots"] == {}


def test_the_remainder_outlasts_a_swap_a_reset_and_a_copy(backend):
    optimizer = after_small_steps(backend, 3, SMALL_STEPS | {"moving_average": {"init": "zero"}})
    with optimizer.averaged():
        assert to_numpy(optimizer.params)["w"] < 1
    optimizer.reset()
    every = [pickle.loads(pickle.dumps(optimizer)), copy.deepcopy(optimizer), optimizer]
    assert list(map(steps_until_it_moves, every)) == [2, 2, 2]


def test_resync_takes_the_weights_as_they_are(backend):
    optimizer = after_small_steps(backend, 3, SMALL_STEPS | {"moving_average": True})
    optimizer.resync()
    assert to_numpy(optimizer.average)["w"] == 1.5
    assert steps_until_it_moves(optimizer) == 5


@pytest.mark.parametrize("dtype", HALVES)
def test_an_old_remainder_does_not_move_a_weight_that_was_set_from_outside(backend, dtype):
    values = np.array([0, 2**-20, -(2**-12), 0.75, 1, -1, 1024])
    optimizer = make(backend, {"name": "sgd", "lr": 0.1}, {"w": [1000] * 7}, dtype)
    assert run(optimizer, [{"w": [1] * 7}])["w"].tolist() == [1000] * 7
    optimizer.params = {"w": values}
    assert run(optimizer, [{"w": [0] * 7}])["w"].tolist() == values.tolist()


@pytest.mark.parametrize(
    ("dtype", "keys"),
    [
        ("bfloat16", {}),
        ("float16", {}),
        ("bfloat16", NEAREST),
        ("float32", {}),
        ("float32", {"weight_decay": {"value": 0.0, "mode": "l2"}}),
        ("float32", {"decoupled_weight_decay": {"value": 0.0}}),
        ("float32", {"decoupled_weight_decay": {"value": 0.5, "exclude": ["w"]}}),
    ],
    ids=["bfloat16", "float16", "nearest", "float32", "l2", "decoupled", "excluded"],
)
def test_an_infinite_weight_that_is_not_decayed_stays_as_it_is(backend, dtype, keys):
    """A trainable mask of logits holds -inf."""
    optimizer = make(
        backend, {"name": "sgd", "lr": 0.25} | keys, {"w": [-np.inf, np.inf, 1]}, dtype
    )
    assert run(optimizer, [{"w": [0, 1, 1]}] * 2)["w"].tolist() == [-np.inf, np.inf, 0.5]


def test_a_file_holds_the_remainder(backend, tmp_path):
    after_small_steps(backend, 3).save(path := tmp_path / "saved", params=True)
    resumed = make(backend, SMALL_STEPS, {"w": [0]}, "bfloat16")
    resumed.load(path)
    assert steps_until_it_moves(resumed) == 2
    reference = make("numpy", SMALL_STEPS, {"w": [0]})
    reference.load(path)
    assert reference.params["w"] == 1.5 - 3 * 2**-10


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_saved_weight_of_another_dtype_is_split_anew(backend, dtype):
    saved = after_small_steps(backend, 3, dtype=dtype).state_dict(params=True)
    resumed = make(backend, SMALL_STEPS, {"w": [0]}, "bfloat16")
    resumed.load_state_dict(saved)
    assert to_numpy(resumed.params)["w"] == 1.5
    assert steps_until_it_moves(resumed) == 2


def test_a_run_may_change_its_precision_with_a_warning(backend):
    compensated, nearest = (
        after_small_steps(backend, 3, SMALL_STEPS | keys) for keys in ({}, NEAREST)
    )
    states = [each.state_dict(params=True) for each in (nearest, compensated)]
    for optimizer, saved in zip((compensated, nearest), states, strict=True):
        with pytest.warns(optiframe.OptiframeWarning, match=r"precision\.weights was"):
            optimizer.load_state_dict(saved)
    assert steps_until_it_moves(compensated) == 5
    assert run(nearest, [{"w": [1]}] * 5)["w"] == 1.5


@pytest.mark.parametrize("stages", [{}, {"moving_average": True}], ids=["rows", "all"])
@pytest.mark.long
def test_sparse_gradients_keep_the_remainder(framework, stages):
    def gradient(dtype):
        dense = native(framework, [[0, 0], [1, -1]], dtype)
        if framework == "torch":
            return dense.detach().to_sparse(1)
        if framework == "jax":
            return dense
        tf = sys.modules["tensorflow"]
        return tf.IndexedSlices(dense[1:], tf.constant([1]), tf.constant([2, 2]))

    spec, start = {"name": "lazyadam", "lr": 1e-3, **stages}, {"w": np.full((2, 2), 1.5)}
    runs = {dtype: make(framework, spec, start, dtype) for dtype in ("bfloat16", "float32")}
    for dtype, optimizer in list(runs.items()) * 10:
        optimizer.step({"w": gradient(dtype)})
    assert_rounded(runs["bfloat16"].params, runs["float32"].params)
    assert to_numpy(runs["bfloat16"].params)["w"][1, 0] < 1.5


@pytest.mark.parametrize("framework", [x for x in BACKENDS if x in ("torch", "keras")])
@pytest.mark.parametrize("spec", ["sgd", "lazyadam"])
def test_sparse_gradients_add_up_a_repeated_row_in_float32(framework, spec):
    ones, rows = native(framework, np.ones((1000, 1)), "bfloat16"), np.zeros(1000, np.int64)
    if framework == "torch":
        sparse = sys.modules["torch"].sparse_coo_tensor
        grad = sparse(rows[None], ones.detach(), (2, 1), check_invariants=True)
    else:
        grad = sys.modules["tensorflow"].IndexedSlices(ones[:], rows, [2, 1])
    optimizer = make(framework, spec, {"w": [[0], [0]]}, "bfloat16")
    optimizer.step({"w": grad})
    assert optimizer.metrics["grad_norm"] == 1000


def test_a_skip_leaves_a_weight_whose_remainder_is_a_tie(backend):
    state = after_small_steps(backend, 4).state_dict()
    odd = make(backend, SMALL_STEPS, {"w": [1 + 2**-7]}, "bfloat16")
    odd.load_state_dict(state)
    assert run(odd, [{"w": [np.nan]}])["w"] == 1 + 2**-7
