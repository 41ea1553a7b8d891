"""Seeded random sequences of operations, in which each backend must follow the reference."""

import copy
import functools
import importlib

import numpy as np
import pytest

import optiframe
import support
from support import interrupting, make, to_numpy

pytestmark = pytest.mark.filterwarnings("ignore:skipped an update", "ignore:the learning rate is")
SHAPES = {"w": (3, 2), "b": (2,), "s": ()}
RULES = [
    {"name": "nadam"},
    {"name": "sgd", "momentum": 0.9, "dampening": 0.3},
    {"name": "schedule_free_adamw", "r": 1},
    {"name": "lamb"},
    {"name": "adafactor"},
    {"name": "radam", "betas": [0.5, 0.8]},
    {"name": "ftrl", "l1": 0.01},
    {"name": "cocob", "alpha": 2},
]
AVERAGES = [{}, {"init": "zero"}, {"init": "zero", "debias": True}, {"overwrite_every": 3}]
OPERATIONS = ["step"] * 30 + ["set"] * 3 + ["resync", "averaged", "advance", "move"] * 2 + ["copy"]
OPERATIONS += ["replace one", "write", "interrupt a step", "interrupt averaged"] * 2
OPERATIONS += ["step and project"] * 4 + ["edit the spec", "interrupt a load"]
SEEDS = {"keras": [0, 2], "jax": [0, 1, 2, 3]}
"""Fewer where a new optimizer, or a new pattern of absent gradients, means compiling."""
OTHER_SEEDS = range(12)
if not support.EXHAUSTIVE:
    SEEDS, OTHER_SEEDS = SEEDS | {"jax": [0, 3]}, range(len(RULES))


def random_spec(rng, seed):
    spec = RULES[seed % len(RULES)] | {
        "lr": {
            "schedule": "cosine",
            "peak": 0.1,
            "steps": 40,
            "unit": rng.choice(["updates", "tokens"]),
        },
        "count": rng.choice(["per_parameter", "shared"], p=[0.7, 0.3]),
        "accumulate": rng.choice([1, 2]),
        "clip_norm": {"value": 1.5, "per_tensor": rng.random() < 0.5},
        "decoupled_weight_decay": {"value": 0.1, "exclude": "bias"},
    }
    if "schedule_free" not in spec["name"]:
        spec["lookahead"] = {"period": 3, "reset_state": rng.random() < 0.4}
        spec["moving_average"] = {"decay": 0.7} | AVERAGES[rng.integers(len(AVERAGES))]
    return spec


def observed(optimizer):
    state = optimizer.state_dict(params=True)
    found = {("counters", name): value for name, value in state["counters"].items()}
    for name, entry in state["params"].items():
        values = entry["slots"] | entry["counts"] | {"value": entry["value"]}
        values["sample"] = entry.get("weight_sample", 0)
        found |= {(name, key): value for key, value in values.items()}
    found |= {("setting", key): x for key, x in optimizer.hyperparams.items()}
    return found | {(name, "evaluated"): x for name, x in to_numpy(optimizer.average).items()}


def edited(rng, spec):
    """With another rate, or another limit on the gradients."""
    key, field = [("lr", "peak"), ("clip_norm", "value")][rng.integers(2)]
    return spec | {key: spec[key] | {field: spec[key][field] / 2}}


def interrupted(rng, optimizer, action):
    """Whether `action` took effect, under a Ctrl-C at a line that it may or may not reach."""
    before = repr(observed(optimizer))
    interrupting.at_line(int(rng.lognormal(6, 1.5)) + 1, action)
    return repr(observed(optimizer)) != before


def look_at_the_average(optimizer):
    with optimizer.averaged():
        pass


def check_sequence(backend, seed, path):
    rng = np.random.default_rng(seed)
    spec, members = random_spec(rng, seed), 2 if seed % 5 in (2, 3) else None

    def values():
        lead = (members,) if members else ()
        return {name: rng.normal(size=lead + shape) for name, shape in SHAPES.items()}

    start, absent = values(), [(rng.choice(list(SHAPES)),), ()]
    absent += [] if backend in SEEDS else [rng.permutation(list(SHAPES))[:2], list(SHAPES)]
    reference, optimizer = (make(name, spec, start, members=members) for name in ("numpy", backend))
    for number, operation in enumerate(rng.permutation(OPERATIONS)):
        given = values()
        if operation in ("step", "step and project"):
            if rng.random() < 0.15:
                given["w"].flat[-1] = rng.choice([np.nan, np.inf])
            given |= dict.fromkeys(absent[rng.integers(len(absent)) if number > 5 else 0])
            active = rng.random(members) < 0.7 if members else None
            for each in (reference, optimizer):
                each.step(given, active=active)
                if operation == "step and project":
                    each.params = {n: x.clip(-1, 1) for n, x in to_numpy(each.params).items()}
        elif operation == "interrupt a step":
            if interrupted(rng, optimizer, functools.partial(optimizer.step, given)):
                reference.step(given)
        elif operation == "interrupt averaged":
            interrupted(rng, optimizer, functools.partial(look_at_the_average, optimizer))
        elif operation == "interrupt a load":
            other = make("numpy", spec, given, members=members)
            other.step(values())
            saved = other.state_dict(params=True)
            if interrupted(rng, optimizer, functools.partial(optimizer.load_state_dict, saved)):
                reference.load_state_dict(saved)
        elif operation == "replace one":
            reference.params = optimizer.params = to_numpy(reference.params) | {"w": given["w"]}
        elif operation == "write":
            settings = {"lr": rng.uniform(0.05, 0.1), "clip_norm": rng.uniform(1, 2)}
            reference.hyperparams.update(settings), optimizer.hyperparams.update(settings)
        elif operation == "edit the spec":
            spec, states = (
                edited(rng, spec),
                [x.state_dict(params=True) for x in (reference, optimizer)],
            )
            reference, optimizer = (
                make(x, spec, given, members=members) for x in ("numpy", backend)
            )
            for each, saved in zip((reference, optimizer), states, strict=True):
                with pytest.warns(optiframe.OptiframeWarning, match="another spec"):
                    each.load_state_dict(saved)
        elif operation == "set":
            reference.params = optimizer.params = given
        elif operation == "resync":
            reference.resync(), optimizer.resync()
        elif operation == "advance":
            reference.advance(tokens=3), optimizer.advance(tokens=3)
        elif operation == "averaged":
            expected = reference.average
            with optimizer.averaged():
                for name, value in to_numpy(optimizer.params).items():
                    np.testing.assert_allclose(value, expected[name], atol=1e-10)
        elif operation == "copy":
            optimizer = copy.deepcopy(optimizer)
        else:  # Through another backend's file, into state that holds something else.
            other = make(rng.choice([*support.BACKENDS, "cells"]), spec, given, members=members)
            optimizer.save(path, params=True)
            other.load(path)
            other.save(path, params=True)
            optimizer.load_state_dict(
                make("numpy", spec, given, members=members).state_dict(params=True)
            )
            optimizer.load(path)
        ours, expected = observed(optimizer), observed(reference)
        assert ours.keys() == expected.keys()
        for key in expected:
            where = f"{key} after {operation}, operation {number} of seed {seed} with {spec}"
            np.testing.assert_allclose(ours[key], expected[key], 1e-9, 1e-10, err_msg=where)


def test_no_backend_parts_from_the_reference(backend, tmp_path):
    importlib.import_module("support.cells")
    for seed in SEEDS.get(backend, OTHER_SEEDS):
        check_sequence(backend, seed, tmp_path / "state")
