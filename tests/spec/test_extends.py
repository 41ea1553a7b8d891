import pytest

from optiframe import Spec, SpecError
from optiframe.spec import chain_keys

COSINE = {"schedule": "cosine", "peak": 1, "steps": 100, "warmup_steps": 10}


@pytest.fixture
def files(tmp_path):
    def write(**texts):
        for name, text in texts.items():
            path = tmp_path / f"{name.replace('_', '/')}.yaml"
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
        return path

    return write


def test_a_preset_is_changed_key_by_key():
    spec = Spec({"extends": "gpt2", "lr": {"steps": 5000}, "weight_decay": {"value": 0.2}})
    expected = Spec("gpt2").to_dict()
    expected["lr"]["steps"], expected["weight_decay"]["value"] = 5000, 0.2
    assert spec.to_dict() == expected


def test_a_bare_number_changes_the_value_and_keeps_the_exclusions():
    decay = Spec({"extends": "gpt2", "weight_decay": 0.2}).weight_decay
    assert (decay.value, decay.exclude) == (0.2, ("bias", "norm", "embedding"))


@pytest.mark.parametrize(
    ("base", "change", "expected"),
    [
        ({"lr": COSINE}, {"learning_rate": 2}, {"lr": 2}),
        ({"lr": COSINE}, {"lr": {"start": 3}}, {"lr": COSINE | {"peak": 3}}),
        ({"lr": COSINE}, {"lr": {"warmup_ratio": 0.5}}, {"lr": COSINE | {"warmup_steps": 50}}),
        ({"lr": COSINE}, {"lr": {"schedule": "constant", "peak": 2}}, None),
        ({"clip_norm": 2}, {"clip_norm": None}, {}),
        (
            {"clip_norm": {"value": COSINE, "eps": 1}},
            {"clip_norm": {"steps": 20}},
            {"clip_norm": {"value": COSINE | {"steps": 20}, "eps": 1}},
        ),
        ({"clip_norm": 2}, {"clip_norm": {"eps": 1}}, {"clip_norm": {"value": 2, "eps": 1}}),
        (
            {"decoupled_weight_decay": 2},
            {"weight_decay": {"exclude": "norm"}},
            {"decoupled_weight_decay": {"value": 2, "exclude": "norm"}},
        ),
        (
            {"weight_decay": {"value": 2, "mode": "l2"}},
            {"decoupled_weight_decay": {"exclude": "norm"}},
            {"decoupled_weight_decay": {"value": 2, "exclude": "norm"}},
        ),
        ({"groups": [{"match": "a", "frozen": True}]}, {"groups": []}, {}),
    ],
)
def test_what_stands_here_wins(base, change, expected, files):
    parent = files(base=str({"name": "adam", **base}).replace("True", "true"))
    expected = change if expected is None else expected
    assert Spec({"extends": parent, **change}) == Spec({"name": "adam", **expected})


def test_a_path_is_taken_from_the_file_that_names_it(files):
    path = files(
        common_base="extends: sac\neps: 0.5",
        common_middle="extends: base.yaml\nlr: 2",
        runs_mine="extends: ../common/middle.yaml\nclip_norm: 3",
    )
    assert (
        Spec(path)
        == Spec.load(path)
        == Spec({"extends": "sac", "eps": 0.5, "lr": 2, "clip_norm": 3})
    )
    assert "extends" not in Spec(path).to_dict()


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ({"a": "extends: a.yaml"}, r"cycle: .*a\.yaml -> .*a\.yaml"),
        ({"b": "extends: a.yaml", "a": "extends: b.yaml"}, r"a\.yaml -> .*b\.yaml -> .*a\.yaml"),
        ({"a": "extends: gone.yaml"}, r"extends: .*gone\.yaml"),
        ({"a": "extends: gtp2"}, "extends: .*gpt2"),
        ({"a": "extends: [gpt2]"}, "the name of a preset, or the path of a file"),
        ({"b": "- 1", "a": "extends: b.yaml"}, "b.yaml"),
    ],
)
def test_a_cycle_or_a_missing_file_is_named(texts, message, files):
    with pytest.raises(SpecError, match=message):
        Spec(files(**texts))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (
            {"extends": "dqn", "centered": None, "eps": None, "lr": None},
            {"name": "rmsprop", "alpha": 0.95, "eps_mode": "inside"},
        ),
        ({"extends": "sac", "momentum": None, "accumulate": None}, {"name": "adam", "lr": 3e-4}),
        (
            {"extends": "dqn", "name": "adam", "eps_mode": None},
            {"name": "adam", "lr": 2.5e-4, "eps": 0.01},
        ),
        ({"extends": "dqn", "name": "lion"}, {"name": "lion", "lr": 2.5e-4}),
    ],
)
def test_null_removes_a_key_and_another_rule_drops_those_that_it_lacks(given, expected):
    assert Spec(given) == Spec(expected)


def test_null_removes_a_key_inside_a_mapping():
    spec = Spec(
        {"extends": "gpt2", "lr": {"warmup_steps": None}, "weight_decay": {"exclude": None}}
    )
    assert (spec.lr.warmup_steps, spec.lr.steps) == (0, 600000)
    assert (spec.weight_decay.value, spec.weight_decay.exclude) == (0.1, ())


def test_a_removed_stage_is_off_though_the_rule_has_it_by_default():
    assert Spec({"extends": "gpt2", "weight_decay": None}).weight_decay.value == 0


@pytest.mark.parametrize("name", ["sgd", "adam", "lion", "muon", "rmsprop"])
def test_a_search_swaps_a_presets_rule_and_keeps_its_decay(name):
    spec, preset = Spec({"extends": "gpt2", "name": name}), Spec("gpt2")
    assert (spec.name, spec.lr, spec.weight_decay) == (name, preset.lr, preset.weight_decay)


def test_an_option_that_is_written_beside_another_rule_must_be_that_rules():
    with pytest.raises(SpecError, match=r"betas.*no such key"):
        Spec({"extends": "gpt2", "name": "sgd", "betas": [0.5, 0.5]})


def test_null_keeps_its_own_meaning_and_hides_no_misspelt_key():
    assert Spec({"extends": "adopt", "clip_power": None}).rule.clip_power is None
    for given in ({"clip_nrom": None}, {"lr": {"warmup_stpes": None}}):
        with pytest.raises(SpecError, match="Did you mean"):
            Spec({"extends": "gpt2", **given})
    everything = dict.fromkeys(chain_keys()) | {"weight_decay": 0.01}
    del everything["decoupled_weight_decay"]
    assert Spec({"extends": "adamw", **everything}) == Spec("adamw")
