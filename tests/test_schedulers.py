import io
import json
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

from optiframe import CheckpointError
from optiframe.schedulers import (
    LambdaScheduler,
    LinearScheduler,
    Scheduler,
    SchedulerList,
    StepScheduler,
)

# Each starts from x = 0.8; the values are those after 0, 1, 2, 3 and 4 steps.
CASES = [
    (LinearScheduler, {"final_value": 0.2, "num_steps": 3}, [0.8, 0.6, 0.4, 0.2, 0.2]),
    (LinearScheduler, {"final_value": -0.8, "num_steps": 4, "min_value": 0}, [0.8, 0.4, 0, 0, 0]),
    (LinearScheduler, {"final_value": 1.6, "num_steps": 2, "max_value": 1}, [0.8, 1, 1, 1, 1]),
    (StepScheduler, {}, [0.8, 0.72, 0.648, 0.5832, 0.52488]),
    (StepScheduler, {"gamma": 0.5, "n_steps": 2}, [0.8, 0.8, 0.4, 0.4, 0.2]),
    (StepScheduler, {"gamma": 0, "n_steps": 2}, [0.8, 0.8, 0, 0, 0]),
    (StepScheduler, {"gamma": -0.5, "mode": "additive", "min_value": 0}, [0.8, 0.3, 0, 0, 0]),
    (StepScheduler, {"gamma": -0.5, "mode": "additive", "max_value": 0}, [0, 0, -0.2, -0.7, -1.2]),
    (LambdaScheduler, {"lambda_fn": lambda n: 2 - n}, [1.6, 0.8, 0, -0.8, -1.6]),
    (
        LambdaScheduler,
        {"lambda_fn": lambda n: 2 - n, "min_value": 0, "max_value": 1},
        [1, 0.8, 0, 0, 0],
    ),
    (LambdaScheduler, {"lambda_fn": lambda n: 1 / n}, [0.8, 0.8, 0.4, 0.8 / 3, 0.2]),
    (Scheduler, {"schedule": {"schedule": "cosine", "steps": 3}}, [0.8, 0.6, 0.2, 0, 0]),
    (Scheduler, {"schedule": {"schedule": "linear", "start": -1, "steps": 2}}, [-1, -0.5, 0, 0, 0]),
    (Scheduler, {"schedule": {"schedule": "constant", "warmup_steps": 2}}, [0, 0.4, 0.8, 0.8, 0.8]),
    (
        Scheduler,
        {"schedule": {"schedule": "piecewise", "boundaries": [2], "values": [1, 3]}},
        [1, 1, 3, 3, 3],
    ),
    (Scheduler, {"schedule": lambda n: n, "min_value": 1, "max_value": 3}, [1, 1, 2, 3, 3]),
]


@pytest.mark.parametrize(("kind", "options", "expected"), CASES)
def test_values_and_resuming(kind, options, expected):
    target = SimpleNamespace(x=0.8)
    scheduler = kind(target, "x", **options)
    for value in expected:
        assert (target.x, type(target.x)) == (pytest.approx(value, abs=1e-15), float)
        other = SimpleNamespace(x=7.0)
        resumed = kind(other, "x", **options)
        resumed.load_state_dict(json.loads(json.dumps(scheduler.state_dict())))
        assert other.x == target.x
        scheduler.step()
        resumed.step()
        assert (other.x, resumed.count) == (target.x, scheduler.count)


def test_construction_does_not_round_the_initial_value():
    group = {"x": 0.1}
    scheduler = LinearScheduler(group, "x", 1, 1e1)
    assert group["x"] == 0.1
    copy = pickle.loads(pickle.dumps(scheduler))
    copy.step()
    assert (copy.count, group["x"]) == (1, 0.1)


def test_arrays_keep_their_type_and_dtype():
    import jax.numpy as jnp
    import tensorflow as tf
    import torch

    for start in [
        np.float32(1),
        np.ones(2, np.float32),
        torch.tensor(1.0, dtype=torch.float64),
        torch.ones(2, dtype=torch.bfloat16),
        jnp.ones(2, jnp.bfloat16),
        tf.constant(1.0, tf.float16),
    ]:
        target = SimpleNamespace(x=start)
        LinearScheduler(target, "x", 0 * start, 2).step()
        assert (type(target.x), target.x.dtype) == (type(start), start.dtype)
        assert target.x.shape == start.shape
        assert np.all(np.asarray(target.x == 0.5)) and np.all(np.asarray(start == 1))


def test_variables_parameters_and_buffers_change_in_place():
    import keras
    import tensorflow as tf
    import torch

    module = torch.nn.Module()
    module.weight = torch.nn.Parameter(torch.tensor([1.0, 2.0]))
    module.register_buffer("eps", torch.tensor(1.0))
    agent = SimpleNamespace(a=tf.Variable(1.0), b=keras.Variable(1.0))
    held = [module.weight, module.eps, agent.a, agent.b]
    targets = [(module, "weight"), (module, "eps"), (agent, "a"), (agent, "b")]
    schedulers = SchedulerList(StepScheduler(*target, gamma=0.5) for target in targets)
    schedulers.step()
    assert held[0].tolist() == [0.5, 1] and [float(x) for x in held[1:]] == [0.5] * 3
    torch.save(schedulers.state_dict(), file := io.BytesIO())
    schedulers.step()
    schedulers.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert held[0].tolist() == [0.5, 1]


def test_a_list_moves_each_scheduler_in_its_own_unit():
    target = SimpleNamespace(a=1.0, b=1.0)
    by_update = StepScheduler(target, "a", 0.5)
    by_token = Scheduler(target, "b", {"schedule": "linear", "steps": 2**33, "unit": "tokens"})
    schedulers = SchedulerList(by_update)
    schedulers.append(SchedulerList([by_token]))
    schedulers.step()
    assert (target.a, target.b) == (0.5, 1)
    schedulers.advance(tokens=2**31, episodes=5)
    assert (target.a, target.b) == (0.5, 0.75)
    with pytest.raises(TypeError, match=r"advance\(tokens"):
        by_token.step()
    with pytest.raises(TypeError, match=r"step\(\)"):
        by_update.advance(tokens=1)


def test_a_schedule_can_count_epochs():
    target = SimpleNamespace(a=1.0)
    by_epoch = Scheduler(target, "a", {"schedule": "linear", "steps": 4, "unit": "epochs"})
    SchedulerList(by_epoch).advance(epochs=1, episodes=2)
    assert target.a == 0.75


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "upgrade"),
        ({"param_name": "c"}, "that of c, not of b"),
        ({"count": -1}, "count"),
        ({"initial": "one"}, "initial"),
        ({"initial": [1.0, 1.0]}, "shape"),
    ],
)
def test_a_list_loads_all_or_nothing(change, message):
    target = SimpleNamespace(a=1.0, b=1.0)
    schedulers = SchedulerList([LinearScheduler(target, name, 0, 2) for name in "ab"])
    saved = {"format": 1, "param_name": "a", "count": 1, "initial": 4.0}
    good = saved | {"param_name": "b"}
    with pytest.raises(CheckpointError, match=message):
        schedulers.load_state_dict({"schedulers": [saved, good | change]})
    with pytest.raises(CheckpointError, match="1 schedulers"):
        schedulers.load_state_dict({"schedulers": [saved]})
    assert (target.a, target.b) == (1, 1)
    schedulers.load_state_dict({"schedulers": [saved, good]})
    assert (target.a, target.b) == (2, 2)


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        (LinearScheduler, ("betta", 1, 2), "Did you mean 'beta'"),
        (LinearScheduler, ("text", 1, 2), "text is 'a', expected a number"),
        (LinearScheduler, ("counts", 1, 2), "cannot hold a fraction"),
        (LinearScheduler, ("beta", 1, 0), "num_steps"),
        (LinearScheduler, ("beta", np.nan, 2), "final_value"),
        (LinearScheduler, ("beta", 1, 2, 1, 0), "min_value"),
        (StepScheduler, ("beta", -1), "additive"),
        (StepScheduler, ("beta", 1, 0), "n_steps"),
        (StepScheduler, ("beta", 1, 1, "additiv"), "Did you mean 'additive'"),
        (LambdaScheduler, ("beta", 2), "lambda_fn"),
        (Scheduler, ("beta", {"schedule": "cosine"}), "steps"),
        (Scheduler, ("beta", {"schedule": "cosine", "steps": 0}), r"schedule\.steps"),
    ],
)
def test_bad_arguments_are_named(kind, arguments, message):
    target = SimpleNamespace(beta=0.5, text="a", counts=np.ones(1, int))
    with pytest.raises((TypeError, ValueError), match=message):
        kind(target, *arguments)
    assert target.beta == 0.5


def test_a_value_that_is_not_finite_is_not_written():
    target = SimpleNamespace(x=1.0)
    scheduler = LambdaScheduler(target, "x", lambda n: np.nan if n else 1)
    with pytest.raises(ValueError, match=r"lambda_fn\(1\) is nan"):
        scheduler.step()
    assert (target.x, scheduler.count) == (1, 0)
