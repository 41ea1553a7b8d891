"""The average as a target network. The values were worked out by hand."""

import numpy as np
import pytest

from support import make, run, to_numpy

SGD = {"name": "sgd", "lr": 1}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"decay": 0.5}, [0, -1, -1, -2.5]),
        ({"decay": 0.5, "init": "first"}, [0, -2, -2, -3]),
        ({"decay": 0.5, "init": "zero", "debias": True}, [0, -2, -2, -10 / 3]),
        ({"decay": 0.5, "start_step": 1}, [-1, -1.5, -1.5, -2.75]),
        ({"equal_weight": True}, [0, -2, -2, -3]),
    ],
)
def test_the_average_moves_on_every_second_update(backend, options, expected):
    optimizer = make(backend, SGD | {"moving_average": options | {"every": 2}}, {"w": 0})
    seen = []
    for _ in expected:
        run(optimizer, [{"w": 1}])
        seen.append(to_numpy(optimizer.average_view)["w"])
    assert seen == pytest.approx(expected)


def test_a_parameter_without_a_gradient_when_it_is_due_moves_at_its_next_update(backend):
    optimizer = make(backend, SGD | {"moving_average": {"decay": 0, "every": 4}}, {"a": 0, "b": 0})
    seen = []
    for grads in [{"a": 1, "b": 1}, {"b": 1}] * 5:
        run(optimizer, [grads])
        seen.append(to_numpy(optimizer.average))
    assert [x["a"] for x in seen] == [0, 0, 0, 0, -3, -3, -3, -3, -5, -5]
    assert [x["b"] for x in seen] == [0, 0, 0, -4, -4, -4, -4, -8, -8, -8]


def test_a_mean_of_equal_weights_counts_each_parameters_own_updates(backend):
    average = {"equal_weight": True, "every": 2}
    optimizer = make(backend, SGD | {"moving_average": average}, {"a": 0, "b": 0})
    run(optimizer, [{"a": 1, "b": 1}, {"b": 1}] * 4)
    assert to_numpy(optimizer.average) == pytest.approx({"a": -3, "b": -5})


@pytest.mark.parametrize("count", ["per_parameter", "shared"])
def test_a_layer_that_is_reset_is_copied_with_the_others(backend, count):
    spec = SGD | {"moving_average": {"decay": 0, "every": 10}, "count": count}
    optimizer, seen = make(backend, spec, {"a": 0, "b": 0}), {"a": set(), "b": set()}
    for update in range(1, 36):
        run(optimizer, [{"a": 1, "b": 1}])
        if update == 14:
            optimizer.reset("a")
        for name, value in to_numpy(optimizer.average).items():
            seen[name].add(-float(value))
    assert seen == {"a": {0, 10, 14, 20, 30}, "b": {0, 10, 20, 30}}


def test_a_group_opts_out_of_the_average_or_of_lookahead(backend):
    stages = {"moving_average": {"decay": 0.5}, "lookahead": {"period": 2}}
    groups = [{"match": "a", "moving_average": False}, {"match": "b", "lookahead": False}]
    spec, start = SGD | stages | {"groups": groups}, dict.fromkeys("abc", 0)
    optimizer, resumed = make(backend, spec, start), make("numpy", spec, start)
    assert run(optimizer, [dict.fromkeys("abc", 1)] * 2) == {"a": -1, "b": -2, "c": -1}
    resumed.load_state_dict(optimizer.state_dict(params=True))
    expected = {"a": -1, "b": -1.25, "c": -0.75}
    assert to_numpy(optimizer.average) == to_numpy(optimizer.average_view) == expected
    assert resumed.average == expected
    assert [len(optimizer.driver.plan.required_slots(i)) for i in range(3)] == [1, 1, 2]


def test_the_view_before_the_first_update_is_the_weights_as_they_are_now(backend):
    optimizer = make(backend, SGD | {"moving_average": {"decay": 0.5}}, {"w": 1})
    assert to_numpy(optimizer.average_view)["w"] == 1
    optimizer.params = {"w": np.array(5.0)}
    assert to_numpy(optimizer.average_view)["w"] == 5
    run(optimizer, [{"w": 2}])
    assert to_numpy(optimizer.average_view)["w"] == 4
