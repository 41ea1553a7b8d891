"""A user's stage in specs: its name, its place in the chain, its settings and the tools."""

import pickle

import numpy as np
import pytest

import optiframe
from optiframe import OptiframeWarning, Spec, SpecError, Stage
from optiframe.cli import main
from optiframe.rules.base import SPEC_KEYS
from optiframe.spec import schema
from optiframe.spec.groups import Group
from optiframe.stages import STAGES, registry
from support import make, registries, run

pytestmark = pytest.mark.usefixtures("registries")
SGD = {"name": "sgd", "lr": 1}
RISING = {"schedule": "linear", "start": 1, "end": 5, "steps": 4}


class Shift(Stage, frozen=True):
    """Adds to the gradient."""

    by: optiframe.Positive = 1.0
    twice: bool = False

    def check(self):
        if self.twice and self.by > 10:
            raise ValueError("twice needs a small shift")

    def gradient(self, xp, p, g, s, k):
        return g + self.by * (2 if self.twice else 1), {}


class Halve(Stage, frozen=True):
    def change(self, xp, p, g, change, s, k):
        return change / 2, {}


def register(name, base=Shift, **options):
    return optiframe.register_stage(name, **options)(type("Mine", (base,), {"__doc__": "Mine."}))


def moved(spec, grad=3.0, start=0.0):
    return run(make("numpy", SGD | spec, {"w": start}), [{"w": grad}])["w"] - start


@pytest.mark.parametrize(
    ("place", "expected"),
    [
        ({}, -1.5),
        ({"after": "clip_value"}, -1.5),
        ({"before": "clip_value"}, -0.5),
        ({"before": "maximize"}, -0.5),
    ],
)
def test_the_place_decides_what_a_stage_sees(place, expected):
    register("shift", **place)
    assert moved({"shift": True, "clip_value": 0.5}) == expected


def test_by_default_a_change_includes_the_decay():
    register("halve", Halve)
    register("early", Halve, before="weight_decay")
    decay = {"decoupled_weight_decay": 0.5}
    assert moved(decay | {"halve": True}, start=8) == -(3 + 4) / 2
    assert moved(decay | {"early": True}, start=8) == -(3 / 2 + 4)


def test_a_change_cannot_follow_lookahead():
    register("halve", Halve, after="lookahead")
    assert moved({"halve": True}) == -1.5
    with pytest.raises(SpecError, match='before="lookahead"'):
        Spec(SGD | {"halve": True, "lookahead": True})


def test_a_spec_keeps_its_chain_whatever_is_registered_later():
    plain = Spec("adam")
    with registries():
        optiframe.register_stage("shift", before="clip_value")(Shift)
        assert Spec("adam") == plain
        assert Spec("adam").to_dict() == plain.to_dict()
        assert plain.shift is None
        spec = Spec(SGD | {"shift": 2, "clip_value": 1})
    for each in (spec, pickle.loads(pickle.dumps(spec))):
        assert each.shift.by == 2
        assert run(make("numpy", each, {"w": 0}), [{"w": 3}])["w"] == -1


def test_its_settings_are_checked_merged_and_saved(tmp_path):
    import jsonschema

    register("shift")
    register("halve", Halve)
    validator = jsonschema.Draft202012Validator(schema.build())
    groups = [{"match": "b", "shift": False, "cautious": False}]
    good = SGD | {"shift": {"by": RISING, "twice": True}, "halve": True, "groups": groups}
    for ending in ("json", "toml", "yaml"):
        Spec(good).save(tmp_path / f"spec.{ending}")
        assert Spec(tmp_path / f"spec.{ending}") == Spec(good)
    assert validator.is_valid(good) and validator.is_valid(Spec(good).to_dict())
    merged = Spec({"extends": str(tmp_path / "spec.json"), "shift": 3}).shift
    assert (merged.by, merged.twice) == (3, True)
    for bad, message in [
        ({"shift": -1}, r"shift\.by: got -1"),
        ({"shift": {"bye": 1}}, "Did you mean 'by'"),
        ({"halve": 2}, "true, false or a dict"),
        ({"groups": [{"match": "b", "shift": {"by": 2}}]}, "its settings are the spec's"),
        ({"groups": [{"match": "b", "accumulate": False}]}, "acts on the whole step"),
    ]:
        assert not validator.is_valid(SGD | bad)
        with pytest.raises(SpecError, match=message):
            Spec(SGD | bad)
    with pytest.raises(SpecError, match="turn it on in the spec"):
        Spec(SGD | {"groups": [{"match": "b", "shift": True}]})
    with pytest.raises(SpecError, match="twice needs a small shift"):
        make("numpy", good, {"w": 0, "b": 0}).hyperparams["shift.by"] = 11


def test_a_setting_named_lr_is_no_rate():
    @optiframe.register_stage("pull")
    class Pull(Stage, frozen=True):
        lr: float = 2.0

        def change(self, xp, p, g, change, s, k):
            return change + self.lr, {}

    (optimizer := make("numpy", SGD | {"pull": True}, {"w": 0})).hyperparams["lr"] = 10
    assert run(optimizer, [{"w": 1}])["w"] == -8


@pytest.mark.parametrize(
    "stage",
    [
        {"maximize": True},
        {"clip_norm": 0.1},
        {"clip_value": 0.1},
        {"adaptive_clip": {"bare_outputs": "first"}},
        {"centralize": {"bare_outputs": "first"}},
        {"gradient_noise": 1.0},
        {"cautious": True},
        {"clip_update": 0.1},
    ],
    ids=lambda stage: next(iter(stage)),
)
def test_a_group_turns_any_stage_off(stage):
    rng, spec = np.random.default_rng(0), SGD | {"momentum": 0.9}
    start, *grads = ({name: rng.normal(size=(3, 2)) for name in "ab"} for _ in range(4))
    groups = [{"match": "b", **dict.fromkeys(stage, False)}]
    result = run(make("numpy", spec | stage | {"groups": groups}, start), grads)
    for name, own in [("a", spec | stage), ("b", spec)]:
        alone = run(make("numpy", own, {name: start[name]}), [{name: g[name]} for g in grads])
        np.testing.assert_allclose(result[name], alone[name], rtol=1e-13)
    assert not np.allclose(result["b"], run(make("numpy", spec | stage, start), grads)["b"])


def test_a_resume_announces_a_stage_that_came_or_went():
    register("shift")
    plain, shifted = (make("numpy", SGD | x, {"w": 0}) for x in ({}, {"shift": True}))
    for source, target in [(plain, shifted), (shifted, plain)]:
        with pytest.warns(OptiframeWarning, match="shift was"):
            target.load_state_dict(source.state_dict())


def test_the_command_line_shows_it(tmp_path, capsys):
    register("shift")
    register("halve", Halve)
    Spec(SGD | {"shift": 2, "halve": True}).save(tmp_path / "spec.json")
    assert main(["show", str(tmp_path / "spec.json")]) == 0
    shown = capsys.readouterr().out
    assert shown.index("shift") < shown.index("sgd") < shown.index("halve")
    assert main(["list", "shift"]) == 0
    assert "by: 1" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("cautious", {}, "taken by Cautious.* replace=True"),
        ("clipvalue", {"replace": True}, "taken, as 'clip_value'"),
        ("weight_decay", {"replace": True}, "the step itself depends"),
        ("lookahead", {"replace": True}, "only a subclass of .*Lookahead"),
        ("momentum", {}, "an option of"),
        ("lr", {}, "belongs to the spec"),
        ("frozen", {}, "belongs to the spec"),
        ("My Stage", {}, "lower-case"),
        ("mine", {"before": "clip_nrom"}, "Did you mean 'clip_norm'"),
        ("mine", {"before": "accumulate"}, "adds up the gradients"),
        ("mine", {"before": "cautious", "after": "maximize"}, "not both"),
    ],
)
def test_a_bad_name_or_place_is_refused(name, options, message):
    before = list(STAGES.items())
    with pytest.raises(ValueError, match=message):
        register(name, **options)
    assert list(STAGES.items()) == before


def test_a_bad_class_is_refused():
    with pytest.raises(TypeError, match=r"define gradient\(\) or change\(\)"):
        register("mine", Stage)
    with pytest.raises(TypeError, match=r"change must take \(self, xp, p, g, change, s, k\)"):
        register("mine", type("Short", (Stage,), {"change": Shift.gradient}))
    with pytest.raises(ValueError, match="belong to every stage"):
        register("mine", type("Keyed", (Halve,), {"__annotations__": {"key": int}}))
    register("mine")
    with pytest.raises(ValueError, match="belong to the chain"):
        fields = {"__annotations__": {"mine": float}, "mine": 1.0}
        optiframe.register_rule("new")(type("New", (type(Spec("sgd").rule),), fields))


def test_no_stage_can_hide_an_attribute():
    public = {x for x in (*dir(Spec("adam")), *Group.__struct_fields__) if not x.startswith("_")}
    assert public - SPEC_KEYS - STAGES.keys() == registry.RESERVED


def test_a_replacement_keeps_the_place_and_is_never_taken_for_a_librarys_stage():
    order = list(STAGES)
    register("clip_value", replace=True)
    register("clip_norm", STAGES["clip_norm"], replace=True)
    assert list(STAGES) == order
    assert moved({"clip_value": 2, "clip_norm": 1}) == -3
    with pytest.raises(SpecError, match="registered its own"):
        Spec({"dialect": "keras", "name": "SGD", "clipvalue": 1})
    for stage in ("clip_norm", "clip_value"):
        with pytest.raises(SpecError, match=stage):
            optiframe.to_stock(SGD | {stage: 1}, "optax")
    with pytest.raises(SpecError, match=r"clip_norm, which this program has replaced"):
        Spec("gpt2")


def test_a_subclass_of_lookahead_runs_beside_it_with_its_own_settings():
    register("slower", STAGES["lookahead"])
    groups = [{"match": "a", "slower": False}, {"match": "b", "lookahead": False}]
    spec = SGD | {"lookahead": {"period": 2}, "slower": {"period": 3, "step_size": 0.25}}
    start, grads = {"a": 0, "b": 0}, [{"a": 1, "b": 1}] * 3
    assert run(make("numpy", spec | {"groups": groups}, start), grads) == {"a": -2, "b": -0.75}
    with pytest.raises(SpecError, match=r"slot names \['slow'\]"):
        make("numpy", spec, start)
