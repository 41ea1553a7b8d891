"""Reading specs whose settings move, or differ by group and layer."""

import math
import warnings

import numpy as np
import pytest

import optiframe
from optiframe import OptiframeWarning, ParamInfo, Spec, SpecError
from optiframe.plan.plan import Plan
from optiframe.rules import RULES
from support import make, native, run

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


def test_a_setting_is_fixed_only_in_a_model_that_needs_it_so(backend, own_rule, float64):
    @optiframe.register_rule("picky")
    class Picky(RULES["mine"], frozen=True):
        def for_param(self, info):
            return Picky(gain=math.sqrt(self.gain)) if info.name == "head" else self

    spec, grads = {"name": "picky", "lr": 1, "gain": 4}, [{"head": 1, "w": 1}]
    optimizer = make(backend, spec, {"head": 0, "w": 0})
    assert run(optimizer, grads) == {"head": -2, "w": -4}
    with pytest.raises(SpecError, match=r"gain: cannot move, .* Python number for head"):
        optimizer.hyperparams["gain"] = 9
    with pytest.raises(SpecError, match="Python number for head"):
        run(make(backend, spec | {"gain": RISING}, {"head": 0, "w": 0}), grads)
    (optimizer := make(backend, spec, {"w": 0})).hyperparams["gain"] = 9
    assert run(optimizer, [{"w": 1}])["w"] == -9


def test_a_write_past_hyperparams_is_refused_by_the_step(framework, own_rule):
    @optiframe.register_rule("picky")
    class Picky(RULES["mine"], frozen=True):
        def update(self, xp, p, g, s, k):
            return -(math.sqrt(self.gain) if g.shape == (7,) else self.gain) * g, {}

    spec, weight = {"name": "picky", "gain": 0.1}, native(framework, np.zeros(7), "float32")
    if framework == "jax":
        import jax

        tx = optiframe.to_optax(spec)
        state = tx.with_hyperparams(tx.init(weight), gain=0.1)
        jax.block_until_ready(jax.jit(tx.update)(weight, state, weight))
        with pytest.raises(Exception, match="gain: cannot move"):
            state = tx.with_hyperparams(state, gain=9)
            jax.block_until_ready(jax.jit(tx.update)(weight, state, weight))
    elif framework == "torch":
        optimizer = optiframe.to_torch(spec, [weight])
        weight.sum().backward()
        optimizer.step()
        optimizer.param_groups[0]["gain"] = 9
        with pytest.raises(SpecError, match="gain: cannot move"):
            optimizer.step()
    else:  # Before it is built, a Keras optimizer does not know the shapes.
        optimizer = optiframe.to_keras(spec)
        optimizer.hyperparams["gain"] = 9
        with pytest.raises(SpecError, match="gain: cannot move"):
            optimizer.apply_gradients([(np.ones(7, np.float32), weight)])


def test_settings_move_in_a_rule_that_reads_shapes_and_adapts(backend, own_rule, float64):
    @optiframe.register_rule("shaped")
    class Shaped(RULES["mine"], frozen=True):
        def for_param(self, info):
            gains = {"kept": 2.0, "tripled": 3 * self.gain}
            return Shaped(gain=gains[info.name]) if info.name in gains else self

        def update(self, xp, p, g, s, k):
            return -(self.gain if g.shape == (5,) else 1.0) * g / g.shape[0], {}

    start = {"kept": np.zeros(5), "w": np.zeros(5), "tripled": np.zeros(5), "short": np.zeros(2)}
    grads = [{name: np.ones_like(x) for name, x in start.items()}]
    written = make(backend, {"name": "shaped", "gain": 2}, start)
    written.hyperparams["gain"] = 0.5
    for optimizer in (written, make(backend, {"name": "shaped", "gain": RISING}, start)):
        result = {name: x[0] for name, x in run(optimizer, grads).items()}
        assert result == pytest.approx({"kept": -0.4, "w": -0.1, "tripled": -0.3, "short": -0.5})


@pytest.mark.parametrize("name", sorted(RULES))
def test_probing_finds_that_our_rules_read_their_settings_in_scalars(name):
    shapes = {"kernel": (5, 4, 3), "embedding": (6, 4), "bias": (5,), "other": ()}
    infos = [ParamInfo.of_layer(role, shape, role) for role, shape in shapes.items()]
    plan = Plan(Spec(name), infos)
    assert plan.blocks[""].fixed.keys() == {*RULES[name].start_options}
    assert not plan.unmovable
    assert all(cohort.records and not cohort.passed_on for cohort in plan.cohorts)
    assert any(cohort.decomposes for cohort in plan.cohorts) == (name == "soap")


@pytest.mark.parametrize("records", [True, False])
def test_a_decomposition_is_found_without_a_declaration(records, registries):
    @optiframe.register_stage("polar")
    class Polar(optiframe.Stage, frozen=True):
        def gradient(self, xp, p, g, s, k):
            if len(g.shape) < 2:
                return g, {}
            u, _, vt = xp.svd(g if records else xp.lib.sin(g))
            return u @ vt, {}

    for shape, decomposes in [((3,), False), ((3, 4), True)]:
        (cohort,) = Plan(
            Spec({"name": "sgd", "polar": True}), [ParamInfo.of_bare("w", shape)]
        ).cohorts
        assert (cohort.decomposes, cohort.records) == (decomposes, records or not decomposes)


@pytest.fixture
def own_rule(registries):
    @optiframe.register_rule("mine")
    class Mine(optiframe.Rule, frozen=True):
        gain: float = 2.0
        angle: float = 0.0

        def update(self, xp, p, g, s, k):
            return -k["lr"] * self.gain * math.cos(self.angle) * g, {}

    return {"name": "mine", "lr": 1}


def test_a_users_rule_moves_the_settings_that_it_only_computes_with(backend, own_rule, float64):
    optimizer = make(backend, own_rule | {"gain": RISING}, {"w": 0})
    assert run(optimizer, [{"w": 1}] * 2)["w"] == pytest.approx(-1.1)
    optimizer.hyperparams["gain"] = 4
    assert run(optimizer, [{"w": 1}])["w"] == pytest.approx(-5.1)
    with pytest.raises(SpecError, match="needs it as a Python number"):
        optimizer.hyperparams["angle"] = np.pi
    with pytest.raises(SpecError, match="needs it as a Python number"):
        Spec(own_rule | {"angle": RISING})
