"""Settings that are written, scheduled, or differ between members.

The measure is a run on NumPy whose spec holds the numbers, which other tests tie to the libraries.
"""

import copy
import pickle
import warnings

import numpy as np
import pytest

import optiframe
import support
from optiframe import OptiframeWarning, SpecError
from support import make, run, to_numpy
from support.problem import draw, relative_error
from support.settings import RULE_SPECS, moved, spec_with

SHAPES = {"w": (4, 3), "b": (3,)}
START, GRADS = draw(8, SHAPES)
ON_EVERY_PATH = ("adamw", "sgd")
"""The other rules run with `long` where each must be compiled."""


def cases(backends):
    def case(backend, name):
        slow = backend in ("keras", "jax") and name not in ON_EVERY_PATH
        return pytest.param(backend, name, marks=[pytest.mark.long] * slow)

    others = ["without_llvmlite", "as_on_a_device"] * ("torch" in support.BACKENDS)
    every = [case(x, name) for x in [*backends, *others] for name in RULE_SPECS]
    return pytest.mark.parametrize(("backend", "name"), every, indirect=["backend"])


def error(result, spec, start=START, grads=GRADS):
    return relative_error(result, run(make("numpy", spec, start), grads), start)


@pytest.mark.parametrize("name", RULE_SPECS)
def test_each_written_setting_acts_as_it_does_in_the_spec(name):
    spec = RULE_SPECS[name]
    # A sign seldom changes.
    start, grads = draw(400 if name in ("lion", "sign_sgd", "rprop") else 8, SHAPES)

    def outcome(optimizer):
        weights = run(optimizer, grads)
        return weights | {f"average {n}": x for n, x in optimizer.average.items()}

    plain = outcome(make("numpy", spec, start))
    for key, value in moved(make("numpy", spec, start).hyperparams).items():
        optimizer = make("numpy", spec, start)
        optimizer.hyperparams[key] = value
        assert optimizer.hyperparams[key] == value
        written, expected = (
            outcome(optimizer),
            outcome(make("numpy", spec_with(spec, {key: value}), start)),
        )
        assert relative_error(written, expected, plain) < 1e-6, key


@cases(support.BACKENDS)
def test_settings_written_in_mid_run_are_those_of_schedules(backend, name):
    spec = RULE_SPECS[name]
    optimizer = make(backend, spec, START)
    old = dict(optimizer.hyperparams)
    if name == "rprop":  # Its rate takes no schedule.
        del old["lr"]
    new = moved(old)

    def steps(before, after):
        if isinstance(before, tuple):
            return list(map(steps, before, after))
        return {"schedule": "piecewise", "boundaries": [3], "values": [before, after]}

    scheduled = spec_with(spec, {key: steps(old[key], new[key]) for key in old})
    run(optimizer, GRADS[:3])
    optimizer.hyperparams.update(new)
    assert error(run(optimizer, GRADS[3:]), scheduled) < 1e-10
    if name in ON_EVERY_PATH or backend not in ("keras", "jax"):
        assert error(run(make(backend, scheduled, START), GRADS), scheduled) < 1e-10


@cases([*support.BACKENDS, "cells"])
def test_a_population_is_its_members_trained_apart(backend, name):
    spec = RULE_SPECS[name]
    start, grads = draw(8, {n: (2, *shape) for n, shape in SHAPES.items()})
    old = dict(make("numpy", spec, START).hyperparams)
    each = [old, moved(old)]
    population = make(backend, spec, start, members=2)
    population.hyperparams.update({key: [x[key] for x in each] for key in old})
    together, average = run(population, grads), to_numpy(population.average)
    for member, values in enumerate(each):
        own, *steps = ({n: x[member] for n, x in tree.items()} for tree in (start, *grads))
        alone = make("numpy", spec_with(spec, values), own)
        for ours, expected in [(together, run(alone, steps)), (average, alone.average)]:
            assert relative_error({n: x[member] for n, x in ours.items()}, expected, own) < 1e-10


def test_a_schedule_of_the_momentum_by_hand(backend):
    momentum = {"schedule": "linear", "start": 0, "end": 1, "steps": 2}
    optimizer = make(backend, {"name": "sgd", "lr": 1, "momentum": momentum}, {"w": 0})
    seen = []
    for _ in range(3):
        seen.append((optimizer.hyperparams["momentum"], run(optimizer, [{"w": 1}])["w"]))
    assert seen == [(0, -1), (0.5, -2.5), (1, -5)]
    optimizer.hyperparams["momentum"] = 0.2
    assert run(optimizer, [{"w": 0}])["w"] == -5.5
    del optimizer.hyperparams["momentum"]
    assert run(optimizer, [{"w": 0}])["w"] == -6


def test_a_written_rate_or_decay_keeps_its_schedules_shape(backend):
    def halving(peak):
        return {"schedule": "exponential", "peak": peak, "rate": 0.5}

    decay = {"value": halving(0.125), "mode": "unscaled"}
    optimizer = make(backend, {"name": "sgd", "lr": halving(1), "weight_decay": decay}, {"w": 16})
    optimizer.hyperparams.update(learning_rate=4, weight_decay=0.5)
    assert run(optimizer, [{"w": 1}] * 2)["w"] == pytest.approx((16 * 0.5 - 4) * 0.75 - 2)
    assert (optimizer.hyperparams["lr"], optimizer.lr) == (4, 4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"betas": (0.9, 1.0)}, r"betas\[1\]"),
        ({"betas": 0.9}, "a list of 2 numbers"),
        ({"eps": -1}, "^eps"),
        ({"lr": float("nan")}, "^lr"),
        ({"lr": [0.1, 0.2]}, "^lr"),
        ({"eps": True}, "^eps"),
        ({"clip_norm": 0}, "^clip_norm"),
        ({"moving_average.decay": 1.5}, "^moving_average.decay"),
        ({"moving_average": 0.5}, "write moving_average.decay"),
        ({"eps": {"schedule": "constant", "peak": 1}}, "put it in the spec"),
        ({"amsgrad": True}, "structure"),
        ({"moving_average.every": 2}, "structure"),
        ({"clip_value": 1}, "no such number"),
        ({"beats": (0.5, 0.5)}, "Did you mean 'betas'"),
    ],
)
def test_a_bad_value_is_refused_and_nothing_is_written(backend, changes, message):
    spec = {"name": "adamw", "clip_norm": 1, "moving_average": True}
    hyperparams = make(backend, spec, {"w": 0}).hyperparams
    before = dict(hyperparams)
    with pytest.raises(SpecError, match=message):
        hyperparams.update({"weight_decay": 0.5, **changes})
    assert dict(hyperparams) == before


def test_values_that_need_another_structure_are_refused(backend):
    with pytest.raises(SpecError, match="keeps no slot"):
        make(backend, "sgd", {"w": 0}).hyperparams["momentum"] = 0.9
    nesterov = make(backend, {"name": "sgd", "momentum": 0.9, "nesterov": True}, {"w": 0})
    with pytest.raises(SpecError, match="nesterov"):
        nesterov.hyperparams["dampening"] = 0.5
    with pytest.raises(SpecError, match="where a slot starts"):
        make(backend, "adagrad", {"w": 0}).hyperparams["initial_accumulator_value"] = 1


def test_a_momentum_may_pass_through_zero(backend):
    optimizer = make(backend, {"name": "sgd", "lr": 1, "momentum": 0.5}, {"w": 0})
    for momentum, grad in [(0.5, 1), (0, 2), (0.5, 0)]:
        optimizer.hyperparams["momentum"] = momentum
        result = run(optimizer, [{"w": grad}])
    assert result["w"] == -4


def test_hyperparams_is_a_mapping():
    hyperparams = make("numpy", {"name": "adam", "lookahead": True}, {"w": 0}).hyperparams
    assert "betas" in hyperparams and "momentum" not in hyperparams
    assert hyperparams.get("momentum") is None
    hyperparams.update({"lookahead": {"step_size": 0.25}, "betas[1]": 0.5})
    assert (hyperparams["lookahead"], hyperparams["betas"]) == ({"step_size": 0.25}, (0.9, 0.5))
    hyperparams.clear()
    assert (hyperparams["lookahead.step_size"], hyperparams["betas"]) == (0.5, (0.9, 0.999))


@pytest.mark.parametrize("members", [None, 2])
def test_written_settings_are_saved_and_move_between_backends(backend, members, tmp_path):
    spec, lead = RULE_SPECS["adamw"], (members,) * bool(members)
    start, grads = draw(4, {n: (*lead, *shape) for n, shape in SHAPES.items()})
    source, target, reference = (
        make(name, spec, start, members=members) for name in (backend, backend, "numpy")
    )
    rates = [0.1, 0.2] if members else 0.1
    source.hyperparams.update(lr=rates, betas=(0.5, 0.6), clip_norm=0.25)
    target.hyperparams["eps"] = 1.0  # The file's run did not write it.
    source.save(tmp_path / "state")
    reference.load(tmp_path / "state")
    target.load_state_dict(reference.state_dict())
    for other in (reference, target, copy.deepcopy(source), pickle.loads(pickle.dumps(source))):
        np.testing.assert_equal(dict(other.hyperparams), dict(source.hyperparams))
    assert relative_error(run(target, grads), run(reference, grads), start) < 1e-12


def test_a_saved_setting_that_the_spec_lacks_is_named_and_a_bad_one_refused():
    source = make("numpy", {"name": "adam", "clip_norm": 1}, {"w": 0})
    source.hyperparams.update(clip_norm=2, eps=0.5)
    target, saved = make("numpy", "adam", {"w": 0}), source.state_dict()
    with pytest.warns(OptiframeWarning, match="clip_norm"):
        target.load_state_dict(saved)
    assert target.hyperparams["eps"] == 0.5
    with pytest.raises(optiframe.CheckpointError, match="eps"):
        source.load_state_dict(saved | {"hyperparams": {"eps": -1}})


def test_a_groups_own_rate_and_layer_decay(backend):
    halving = {"schedule": "exponential", "peak": 8, "rate": 0.5}
    spec = {"name": "sgd", "lr": 1, "layer_decay": {"rate": 0.5, "layers": "blocks.*"}}
    spec["groups"] = [{"match": "head", "lr": halving}, {"match": "embed", "lr_scale": 3}]
    names = ["embed", "blocks.2.w", "blocks.10.w", "blocks.10.b", "norm", "head"]
    optimizer = make(backend, spec, dict.fromkeys(names, 0))

    def rates():
        before = to_numpy(optimizer.params)
        after = run(optimizer, [dict.fromkeys(names, 1)])
        return pytest.approx([before[name] - after[name] for name in names], abs=1e-12)

    assert rates() == [3 / 8, 1 / 4, 1 / 2, 1 / 2, 1, 8]
    optimizer.hyperparams.update({"layer_decay.rate": 1, "groups[1].lr_scale": 5})
    assert rates() == [5, 1, 1, 1, 1, 4]
    optimizer.lr = 2  # A host that anneals the rate anneals all of them.
    assert rates() == [10, 2, 2, 2, 2, 4]
    assert optimizer.hyperparams["groups[0].lr"] == 16
    optimizer.hyperparams["groups[0].lr"] = 24
    assert (optimizer.hyperparams["groups[0].lr"], rates()) == (24, [10, 2, 2, 2, 2, 3])


@pytest.mark.parametrize("key", ["lr", "momentum"])
@pytest.mark.filterwarnings("ignore:skipped an update")
def test_a_callable_that_returns_nan_is_treated_as_a_gradient_would_be(backend, key):
    spec = {"name": "sgd", "lr": 1, key: lambda n: 0.5 + 0 * n * np.nan}
    optimizer = make(backend, spec, {"w": 0})
    assert run(optimizer, [{"w": 1}])["w"] == 0
    assert optimizer.metrics["skipped"] == 1
    with pytest.raises(optiframe.NonFiniteError, match=f"the value of {key}"):
        run(make(backend, spec | {"on_nonfinite": "raise"}, {"w": 0}), [{"w": 1}])


@pytest.mark.parametrize("unit", ["tokens", "epochs"])
def test_a_unit_that_is_never_advanced_warns_once(backend, unit, monkeypatch):
    monkeypatch.setattr("optiframe.state.progress.UnitWatch.PATIENCE", 3)
    lr = {"schedule": "constant", "peak": 1, "warmup_steps": 4, "unit": unit}
    forgotten, counted = (make(backend, {"name": "sgd", "lr": lr}, {"w": 0}) for _ in "12")
    with pytest.warns(OptiframeWarning, match=rf"advance\({unit}=") as caught:
        run(forgotten, [{"w": 1}] * 7)
    assert len(caught) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error", OptiframeWarning)
        counted.advance(**{unit: 1})
        assert run(counted, [{"w": 1}] * 8)["w"] == -2
