"""Every backend against the float64 reference, over 200 steps of fixed gradients."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import support
from optiframe import Spec
from optiframe.rules import RULES
from support import make, run, to_numpy
from support.problem import GRADIENT_RULES, SHAPES, draw, full_chain, relative_error
from support.schedules import EXAMPLES

STEPS = 200
TOLERANCES = {"float64": 1e-10, "float32": 1e-4}
# A sign flips on rounding alone. So does SOAP's step along a direction that has no gradient yet.
FLOAT64_ONLY = ("lion", "soap")
CASES = [
    (name, stages, dtype)
    for name in sorted(GRADIENT_RULES)
    for stages in ("alone", "chain")
    for dtype in TOLERANCES
    if dtype == "float64" or name not in FLOAT64_ONLY
]


def spec_for(name, stages):
    spec = full_chain(RULES[name]) if stages == "chain" else {"name": name, "lr": 0.02}
    # Prodigy learns from its first steps, which at its default are mostly rounding in float32.
    return Spec(spec | {"d0": 0.1} if name == "prodigy" else spec)


def outcome(backend, spec, dtype, steps=STEPS):
    start, grads = draw(steps)
    optimizer = make(backend, spec, start, dtype)
    results = [run(optimizer, grads)]
    if spec.moving_average or spec.rule.keeps_average:
        results.append(to_numpy(optimizer.average))
    return results


reference = functools.cache(outcome)


def assert_follows_the_reference(backend, spec, dtype, steps=STEPS):
    with support.precision(int(dtype[-2:])):
        results = outcome(backend, spec, dtype, steps)
    for result, expected in zip(results, reference("numpy", spec, "float64", steps), strict=True):
        assert relative_error(result, expected, draw(0)[0]) < TOLERANCES[dtype]


def runs():
    """Keras and JAX compile each case anew, so they run a rule alone in float64 and under the chain
    in float32; test_settings has its chain in float64. OPTIFRAME_TEST_EXHAUSTIVE=1 runs all."""
    for framework in support.BACKENDS[1:]:
        for name, stages, dtype in CASES:
            is_plain = (stages, dtype) == ("alone", "float64")
            is_hardest = stages == "chain" and (dtype == "float32" or name in FLOAT64_ONLY)
            if framework == "torch" or (is_plain and name in ("adamw", "sgd", "muon")):
                yield framework, name, stages, dtype
            elif is_plain or is_hardest or support.EXHAUSTIVE:
                yield pytest.param(framework, name, stages, dtype, marks=pytest.mark.long)


@pytest.mark.parametrize(("framework", "name", "stages", "dtype"), list(runs()))
def test_every_rule(framework, name, stages, dtype):
    assert_follows_the_reference(framework, spec_for(name, stages), dtype)


@pytest.mark.parametrize(("name", "stages", "dtype"), CASES)
@pytest.mark.parametrize("path", ["without_llvmlite", "as_on_a_device"])
def test_every_rule_on_the_other_torch_paths(path, name, stages, dtype, request):
    request.getfixturevalue(path)
    # These move so little at first that a short run would measure the weights' own rounding.
    steps = STEPS if support.EXHAUSTIVE or name in ("adadelta", "cocob", "lars") else 50
    assert_follows_the_reference("torch", spec_for(name, stages), dtype, steps)


@st.composite
def specs(draw):
    rule = RULES[draw(st.sampled_from(sorted(GRADIENT_RULES)))]
    rate = draw(st.sampled_from([0.02, *(s for s in EXAMPLES.values() if "unit" not in s)]))
    rate = 0.02 if rule.name == "rprop" else rate
    spec = {"name": rule.name, "lr": rate, "accumulate": draw(st.integers(1, 3))}
    if "betas" in rule.__struct_fields__:
        spec["betas"] = [draw(st.floats(0.5, 0.95)), draw(st.floats(0.8, 0.9999))]
        spec["betas"] += [0.99] * (rule.name == "adan")
    for flag in ("amsgrad", "centered", "bias_correction"):
        if flag in rule.__struct_fields__:
            spec[flag] = draw(st.booleans())
    modes = ["decoupled", "l2"] + ["unscaled"] * (not rule.refuses)
    stages = {
        "clip_norm": st.fixed_dictionaries(
            {"value": st.floats(0.5, 8), "per_tensor": st.booleans()}
        ),
        "clip_value": st.floats(0.2, 2),
        "weight_decay": st.fixed_dictionaries(
            {
                "value": st.floats(0, 0.1),
                "mode": st.sampled_from(modes),
                "exclude": st.sampled_from([[], ["bias"]]),
            }
        ),
        "lookahead": st.fixed_dictionaries(
            {
                "period": st.integers(3, 7),
                "step_size": st.floats(0.1, 1),
                "reset_state": st.just(False) if rule.name == "prodigy" else st.booleans(),
            }
        ),
        "moving_average": st.fixed_dictionaries(
            {"decay": st.floats(0, 0.95), "dynamic_decay": st.booleans()},
            optional={"start_step": st.integers(0, 9), "overwrite_every": st.integers(2, 9)},
        ),
        "groups": st.sampled_from(
            [
                [{"match": "b", "frozen": True}],
                [{"match": "bias", "rule": {"name": "sgd", "momentum": 0.5}}],
            ]
        ),
        "maximize": st.booleans(),
        "on_nonfinite": st.sampled_from(["skip", "raise", "ignore"]),
    }
    allowed = {key: value for key, value in stages.items() if key not in rule.refuses}
    return Spec(spec | draw(st.fixed_dictionaries({}, optional=allowed)))


@pytest.mark.parametrize("name", support.BACKENDS[1:])
@settings(max_examples=25, deadline=None, derandomize=True, database=None, phases=["generate"])
@given(spec=specs())
@pytest.mark.long
def test_random_specs(name, spec):
    assert Spec(spec.to_dict()) == spec
    assert_follows_the_reference(name, spec, "float64")


@pytest.mark.parametrize("name", ["nadam", "lamb", "soap", "schedule_free_adamw"])
@pytest.mark.long
def test_state_saved_at_any_step_continues_bit_for_bit(backend, name):
    spec, (start, grads) = spec_for(name, "chain"), draw(19)
    whole, resumed = (make(backend, spec, start, "float32") for _ in range(2))
    saved = []
    for grad in grads:
        saved.append((to_numpy(whole.params), whole.state_dict()))
        run(whole, [grad])
    for step, (params, state) in reversed(list(enumerate(saved))):
        resumed.params = params
        resumed.load_state_dict(state)
        np.testing.assert_equal(run(resumed, grads[step:]), to_numpy(whole.params))
        np.testing.assert_equal(resumed.state_dict(), whole.state_dict())


@pytest.mark.filterwarnings("ignore:skipped an update")
@pytest.mark.parametrize("name", ["nadam", "lamb", "soap"])
@pytest.mark.long
def test_members_train_as_if_apart(backend, name, float64):
    spec, members = spec_for(name, "chain"), [draw(30, seed=seed) for seed in range(3)]
    members[1][1][5]["w"][0, 0] = np.nan
    members[2][1][7]["w"] *= 1e30

    def stack(trees):
        return {key: np.stack([tree[key] for tree in trees]) for key in SHAPES}

    together = make(backend, spec, stack([start for start, _ in members]), members=3)
    for step in range(30):
        together.step(
            stack([grads[step] for _, grads in members]), active=[step % 3 > 0, True, True]
        )
    members[0] = members[0][0], [g for step, g in enumerate(members[0][1]) if step % 3]
    apart = stack([run(make("numpy", spec, start), grads) for start, grads in members])
    assert relative_error(to_numpy(together.params), apart, stack([s for s, _ in members])) < 1e-10
    assert together.metrics["step"].tolist() == [10, 14, 15]
