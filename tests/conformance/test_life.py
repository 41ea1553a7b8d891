"""The life of the state: start, skip, resync, swap, copy. The values were worked out by hand."""

import copy
import pickle
import stat

import numpy as np
import pytest

import optiframe
import support
from optiframe.state import life
from support import make, run, to_numpy
from support.problem import FULL_CHAIN, draw

pytestmark = pytest.mark.filterwarnings("ignore:skipped an update")
FROM_ZERO = {"name": "sgd", "lr": 1, "moving_average": {"decay": 0.5, "init": "zero"}}
LOOKAHEAD = FROM_ZERO | {"lookahead": {"period": 1, "step_size": 0.5}}
CHAIN = {"name": "nadam", **FULL_CHAIN}


@pytest.mark.parametrize(
    "before",
    [[], [{"w": np.nan, "v": 0}], [{"w": None, "v": 1}]],
    ids=["nothing", "a skip", "no gradient"],
)
def test_slow_weights_start_from_what_the_first_update_finds(backend, before):
    optimizer = make(backend, LOOKAHEAD, {"w": 0, "v": 0})
    run(optimizer, before)
    optimizer.params = {"w": np.array(10.0), "v": np.array(0.0)}
    assert run(optimizer, [{"w": 1, "v": 1}])["w"] == 9.5


def test_members_start_when_they_first_take_part(backend):
    optimizer = make(backend, LOOKAHEAD, {"w": [0, 0]}, members=2)
    optimizer.step({"w": np.ones(2)}, active=[True, False])
    optimizer.params = {"w": np.array([-0.5, 10.0])}
    assert run(optimizer, [{"w": [1, 1]}])["w"].tolist() == [-1, 9.5]


def test_resync_before_the_first_step_restarts_an_average_from_zero(backend):
    optimizer = make(backend, FROM_ZERO, {"w": 10})
    optimizer.resync()
    run(optimizer, [{"w": 1}])
    assert to_numpy(optimizer.average)["w"] == 9.5


def test_the_average_of_a_weight_that_never_moved_is_the_weight(backend):
    optimizer, resumed = (make(backend, FROM_ZERO, {"w": 5, "v": 3}) for _ in range(2))
    run(optimizer, [{"v": 1}])
    resumed.load_state_dict(optimizer.state_dict())
    assert to_numpy(optimizer.average) == to_numpy(resumed.average) == {"w": 5, "v": 1}
    with optimizer.averaged():
        assert to_numpy(optimizer.params) == {"w": 5, "v": 1}


def test_a_members_weight_without_a_gradient_stands_still(backend):
    spec = {"name": "sgdw", "lr": 1, "weight_decay": 0.5, "accumulate": 2}
    optimizer = make(backend, spec, {"a": [8, 8], "b": [8, 8]}, members=2)
    zeros = np.zeros(2)
    optimizer.step({"a": zeros, "b": zeros}, active=[True, False])
    for _ in range(5):
        optimizer.step({"a": zeros}, active=[True, True])
    assert {n: x.tolist() for n, x in to_numpy(optimizer.params).items()} == {
        "a": [1, 2],
        "b": [4, 8],
    }


def test_one_member_restarts_alone(backend):
    start, grads = draw(7, {"w": (2, 3, 2), "b": (2, 2)})
    optimizer, untouched = (make(name, CHAIN, start, members=2) for name in (backend, "numpy"))
    fresh = make("numpy", CHAIN, {n: x[1] for n, x in run(optimizer, grads).items()})
    life.restart(optimizer.driver.storage, np.array([False, True]))
    result, first = run(optimizer, grads), run(untouched, grads * 2)
    second = run(fresh, [{name: x[1] for name, x in grad.items()} for grad in grads])
    for name in start:
        np.testing.assert_allclose(result[name], [first[name][0], second[name]], atol=1e-12)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_alone(backend, clone):
    start, grads = draw(7)
    optimizer = make(backend, CHAIN, start)
    optimizer.lr = 0.3
    before = run(optimizer, [grad | {"b": None} for grad in grads])
    twin = clone(optimizer)
    result = run(twin, grads)
    np.testing.assert_equal(to_numpy(optimizer.params), before)
    np.testing.assert_equal(run(optimizer, grads), result)
    assert not np.array_equal(result["w"], before["w"])


@pytest.mark.parametrize(
    "action",
    [
        copy.deepcopy,
        pickle.dumps,
        optiframe.Optimizer.resync,
        lambda optimizer: optimizer.average,
        lambda optimizer: optimizer.state_dict(params=True),
        lambda optimizer: optimizer.load_state_dict(optimizer.state_dict()),
    ],
)
def test_what_would_lose_the_training_weights_is_refused(backend, action):
    optimizer = make(backend, FROM_ZERO, {"w": 3})
    run(optimizer, [{"w": 1}])
    with optimizer.averaged(), pytest.raises(RuntimeError, match="inside"):
        action(optimizer)
    assert to_numpy(optimizer.params)["w"] == 2


@pytest.mark.parametrize("name", [name for name in ("torch", "keras") if name in support.BACKENDS])
def test_the_native_optimizer_and_the_common_one_share_the_swap(name):
    optimizer = make(name, FROM_ZERO, {"w": 3})
    with optimizer.native.averaged():
        for action in (
            lambda: optimizer.state_dict(params=True),
            lambda: copy.deepcopy(optimizer.native),
        ):
            with pytest.raises(RuntimeError, match="inside"):
                action()


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_saving_keeps_the_files_mode(mode, tmp_path):
    optimizer = make("numpy", "adam", {"w": 0})
    for path, save in [
        (tmp_path / "state", optimizer.save),
        (tmp_path / "a.yaml", optimizer.spec.save),
    ]:
        path.touch()
        path.chmod(mode)
        save(path)
        assert stat.S_IMODE(path.stat().st_mode) == mode
