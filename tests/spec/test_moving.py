"""Reading specs whose settings move, or differ by group and layer."""

import math
import warnings

import numpy as np
import pytest

import optiframe
from optiframe import OptiframeWarning, Spec, SpecError
from optiframe.rules import RULES
from support import make, run

RISING = {"schedule": "linear", "start": 0.5, "end": 0.9, "steps": 4}
WSD = {"schedule": "wsd", "peak": 1, "steps": 10}


def test_schedules_anywhere_are_saved(tmp_path):
    spec = {"name": "adamw", "betas": [RISING, 0.99], "eps": RISING, "clip_norm": {"value": RISING}}
    spec |= {"lookahead": {"step_size": RISING}, "moving_average": {"every": 2}}
    spec["groups"] = [{"match": "a", "lr": RISING, "lr_scale": RISING, "lookahead": False}]
    spec["layer_decay"] = {"rate": RISING, "layers": "blocks.*"}
    for ending in ("json", "yaml", "toml"):
        Spec(spec).save(tmp_path / f"spec.{ending}")
        assert Spec(tmp_path / f"spec.{ending}") == Spec(spec)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"betas": [RISING | {"end": 1.0}, 0.9]}, r"betas\[0\]"),
        ({"eps": RISING | {"end": -1}}, "^eps"),
        ({"amsgrad": RISING}, "^amsgrad"),
        ({"name": "adagrad", "initial_accumulator_value": RISING}, "where a slot starts"),
        ({"lr": WSD}, "decay_steps"),
        ({"lr": WSD | {"decay_steps": 8, "warmup_steps": 3}}, "do not fit"),
        ({"lr": WSD | {"decay_steps": 1, "decay_ratio": 0.1}}, "not both"),
        ({"lr": {"schedule": "constant", "peak": 1, "warmup_ratio": 0.1}}, "share of steps"),
        ({"lr": {"schedule": "cyclic", "peak": 1, "base": 0, "gamma": 0.5}}, "exp_range"),
        ({"groups": [{"match": "a", "lookahead": True}]}, "lookahead"),
        ({"layer_decay": {"rate": 0.5}}, "layer_decay.layers"),
        ({"moving_average": {"every": 0}}, "moving_average.every"),
    ],
)
def test_what_cannot_work_is_refused(changes, message):
    with pytest.raises(SpecError, match=message):
        Spec({"name": "adam", **changes})


def test_another_rule_in_a_group_says_that_it_inherits_nothing():
    spec = {"name": "adamw", "betas": [0.9, 0.95]}
    with pytest.warns(OptiframeWarning, match=r"default betas: \[0.9, 0.999\]"):
        Spec(spec | {"groups": [{"match": "a", "rule": {"name": "lamb", "eps": 1e-6}}]})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        Spec(spec | {"groups": [{"match": "a", "rule": {"name": "lamb", "betas": [0.9, 0.999]}}]})


def test_layer_decay_names_what_it_cannot_place():
    spec = {"name": "sgd", "lr": 1, "layer_decay": {"rate": 0.5, "layers": "h.*"}}
    start, grads = dict.fromkeys(["conv1", "h.0.w"], 0), [dict.fromkeys(["conv1", "h.0.w"], 1)]
    with pytest.warns(OptiframeWarning, match=r"\['conv1'\] are in no layer"):
        assert run(make("numpy", spec, start), grads) == {"conv1": -1, "h.0.w": -0.5}
    spec["layer_decay"]["before"] = "conv1"
    assert run(make("numpy", spec, start), grads) == {"conv1": -0.25, "h.0.w": -0.5}
    with pytest.raises(SpecError, match="matches no parameter"):
        make("numpy", spec, {"conv1": 0})


def test_layer_decay_reads_whole_words_and_guesses_no_order():
    spec = {"name": "sgd", "lr": 1, "layer_decay": {"rate": 0.5, "layers": "layers.*"}}
    names = ["patchEmbed.norm", "layers.0.w", "embed_out", "system_head", "norm_pre"]
    with pytest.warns(OptiframeWarning, match=r"\['norm_pre'\] are in no layer"):
        optimizer = make("numpy", spec, dict.fromkeys(names, 0))
    result = run(optimizer, [dict.fromkeys(names, -1)])
    assert [result[name] for name in names] == [0.25, 0.5, 1, 1, 1]
    with pytest.raises(SpecError, match="List a pattern for each"):
        make("numpy", spec, {"encoder.layers.0.w": 0, "decoder.layers.0.w": 0})


def test_a_rule_that_tells_parameters_apart_keeps_its_numbers(backend, own_rule, float64):
    @optiframe.register_rule("picky")
    class Picky(RULES["mine"], frozen=True):
        def for_param(self, info):
            return Picky(gain=math.sqrt(self.gain)) if info.name == "head" else self

    try:
        optimizer = make(backend, {"name": "picky", "lr": 1, "gain": 4}, {"head": 0, "w": 0})
        assert run(optimizer, [{"head": 1, "w": 1}]) == {"head": -2, "w": -4}
        with pytest.raises(SpecError, match="constant schedule"):
            optimizer.hyperparams["gain"] = 9
        moving = {"name": "picky", "lr": 1, "gain": {"schedule": "constant", "peak": 4}}
        (optimizer := make(backend, moving, {"w": 0})).hyperparams["gain"] = 9
        assert run(optimizer, [{"w": 1}])["w"] == -9
    finally:
        del RULES["picky"]


@pytest.fixture
def own_rule():
    @optiframe.register_rule("mine")
    class Mine(optiframe.Rule, frozen=True):
        gain: float = 2.0
        angle: float = 0.0

        def update(self, xp, p, g, s, k):
            return -k["lr"] * self.gain * math.cos(self.angle) * g, {}

    yield {"name": "mine", "lr": 1}
    del RULES["mine"]


def test_a_users_rule_moves_the_settings_that_it_only_computes_with(backend, own_rule, float64):
    optimizer = make(backend, own_rule | {"gain": RISING}, {"w": 0})
    assert run(optimizer, [{"w": 1}] * 2)["w"] == pytest.approx(-1.1)
    optimizer.hyperparams["gain"] = 4
    assert run(optimizer, [{"w": 1}])["w"] == pytest.approx(-5.1)
    with pytest.raises(SpecError, match="needs it as a Python number"):
        optimizer.hyperparams["angle"] = np.pi
    with pytest.raises(SpecError, match="needs it as a Python number"):
        Spec(own_rule | {"angle": RISING})
