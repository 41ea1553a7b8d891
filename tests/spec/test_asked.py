"""What a spec asks for is done or refused."""

import json
import pickle
import warnings

import numpy as np
import pytest

from optiframe import OptiframeWarning, Optimizer, Spec, SpecError, compare, explain
from optiframe.cli import main
from optiframe.parity import check
from support import BACKENDS

pytestmark = pytest.mark.filterwarnings("error::optiframe.OptiframeWarning")

LAYER = {"kernel": np.ones((2, 2)), "bias": np.ones(2)}
TREE = {"encoder": {"Block_0": LAYER, "Block_1": LAYER}, "head": LAYER}
LAYERS = {"rate": 0.5, "layers": "Block_*"}
SELECTING = {
    "groups[0]": lambda x, more: {"groups": [{"match": ["head", x], "frozen": True, **more}]},
    "weight_decay": lambda x, more: {"weight_decay": {"value": 1, "exclude": x, **more}},
    "groups[0].weight_decay": lambda x, more: {
        "groups": [{"match": "head", "weight_decay": {"value": 1, "exclude": x, **more}}]
    },
    "centralize": lambda x, more: {"centralize": {"exclude": x, **more}},
    "adaptive_clip": lambda x, more: {"adaptive_clip": {"exclude": x, **more}},
    "parameters[0]": lambda x, more: {
        "parameters": [{"match": ["head", x], "role": "other", **more}]
    },
    "layer_decay": lambda x, more: {"layer_decay": LAYERS | {"before": x, **more}},
}


def selecting(path, pattern="encodr", **more):
    return {"name": "adamw"} | SELECTING[path](pattern, more)


def as_saved_earlier(spec):
    data = Spec(spec).to_dict()
    del data["max_skips"]
    return data


@pytest.mark.parametrize("path", SELECTING)
def test_a_pattern_that_matches_nothing_is_refused_unless_it_is_optional(path):
    with pytest.raises(SpecError, match="Did you mean 'encoder'") as error:
        Optimizer(selecting(path), TREE)
    assert str(error.value).endswith(f"optional: true in {path}.")
    saved = json.loads(json.dumps(Spec(selecting(path, optional=True)).to_dict()))
    assert Optimizer(saved, TREE).spec == Spec(selecting(path))
    with pytest.raises(SpecError, match="matches no parameter"):
        Optimizer(Spec(selecting(path)).to_dict(), TREE)


@pytest.mark.parametrize(
    ("pattern", "near"),
    [("encoder.block_0", "Block_0"), (r"re:^encodr\.Block_\d", "encoder"), ("nrom", "norm")],
)
def test_the_suggestion_is_for_the_part_that_is_misspelt(pattern, near):
    with pytest.raises(SpecError, match=f"Did you mean '{near}'"):
        explain(selecting("weight_decay", pattern), TREE)


def test_a_model_may_lack_a_role():
    assert [row.weight_decay for row in explain("gpt2", TREE)] == [0.1, 0] * 3


def test_a_group_inherits_optional_with_the_exclusions():
    spec = selecting("weight_decay", optional=True)
    spec["groups"] = [{"match": "head", "weight_decay": 2}]
    assert explain(spec, TREE)[-1].weight_decay == 2


@pytest.mark.parametrize("path", SELECTING)
def test_a_spec_that_was_saved_before_the_key_existed_goes_on(path):
    spec = Spec(as_saved_earlier(selecting(path)))
    assert Optimizer(spec.to_dict(), TREE).spec == Spec(selecting(path))
    del vars(older := Spec(selecting(path)))["max_skips"]
    assert Optimizer(pickle.loads(pickle.dumps(older)), TREE).spec == spec


def test_a_typo_in_such_a_spec_is_heard_of_until_it_is_saved_again():
    older = as_saved_earlier({"name": "sgd"})
    with pytest.warns(OptiframeWarning, match="'haed' matches no parameter.*head"):
        optimizer = Optimizer(older | {"groups": [{"match": "haed", "frozen": True}]}, TREE)
    with warnings.catch_warnings(action="error"):
        Optimizer(optimizer.spec.to_dict(), TREE)


def test_new_patterns_on_top_of_such_a_spec_are_checked(tmp_path):
    (path := tmp_path / "old.json").write_text(
        json.dumps(as_saved_earlier(selecting("weight_decay")))
    )
    assert explain({"extends": path, "lr": 2}, TREE)[0].lr == 2
    with pytest.raises(SpecError, match="'haed' matches no"):
        explain({"extends": path, "weight_decay": {"exclude": "haed"}}, TREE)


def test_the_tools_say_what_their_own_network_leaves_unchecked():
    spec = {"name": "sgd", "groups": [{"match": "encoder", "lr_scale": 2}]}
    with pytest.raises(ValueError, match="'encoder' matches no parameter of the built-in"):
        compare(spec, "sgd", steps=3)
    with pytest.warns(OptiframeWarning, match="pass your own as networks"):
        assert check.measure(spec, BACKENDS[-1], 2, "float64", None).passed
    with pytest.raises(SpecError, match="Did you mean 'encoder'"):
        compare(selecting("groups[0]"), "adamw", TREE)


@pytest.mark.parametrize(
    ("key", "block", "short", "expected"),
    [
        ("weight_decay", {"value": 1, "mode": "l2", "exclude": "norm"}, 0.05, {"value": 0.05}),
        ("clip_norm", {"value": 1, "per_tensor": True}, 2, {"value": 2}),
        ("adaptive_clip", {"exclude": "head"}, 0.5, {"value": 0.5}),
        ("clip_update", {"value": 1, "mode": "rms"}, 2, {"value": 2}),
        ("gradient_noise", {"seed": 3}, 0.5, {"eta": 0.5}),
        ("line_search", {"factor": 0.25}, 4, {"trials": 4}),
        ("subsample", {"fraction": 0.5, "seed": 3}, 8, {"fraction": None, "rows": 8}),
        ("lookahead", {"period": 3}, True, {}),
        ("centralize", {"exclude": "head"}, True, {}),
    ],
)
def test_a_short_form_beside_extends_keeps_the_other_settings(
    key, block, short, expected, tmp_path
):
    (path := tmp_path / "base.json").write_text(json.dumps({"name": "adamw", key: block}))
    assert Spec({"extends": path, key: short}) == Spec({"name": "adamw", key: block | expected})


def test_a_block_beside_extends_keeps_an_inherited_short_form(tmp_path):
    (path := tmp_path / "base.yaml").write_text("name: sgd\nadaptive_clip: 0.5")
    assert Spec({"extends": path, "adaptive_clip": {"eps": 1}}).adaptive_clip.value == 0.5


@pytest.mark.parametrize("name", ["adamw", "Adam"])
def test_a_groups_rule_of_the_same_family_keeps_the_specs_options(name):
    group = {"match": "head", "rule": {"name": name, "eps": 1e-6}}
    rule = Spec({"name": "adamw", "betas": [0.5, 0.9], "groups": [group]}).groups[0].rule
    assert (rule.betas, rule.eps) == ((0.5, 0.9), 1e-6)


def test_a_group_without_a_momentum_does_not_inherit_nesterov():
    groups = [{"match": "bias", "rule": {"name": "sgd", "momentum": 0}}]
    spec = Spec({"name": "sgd", "momentum": 0.9, "nesterov": True, "groups": groups})
    assert not spec.groups[0].rule.nesterov


def test_a_null_of_a_groups_rule_survives_toml(tmp_path):
    group = {"match": "head", "rule": {"name": "adabelief", "threshold": None}}
    spec = Spec({"name": "adabelief", "threshold": 5, "groups": [group]})
    spec.save(tmp_path / "spec.toml")
    assert Spec(tmp_path / "spec.toml").groups[0].rule.threshold is None
    earlier = as_saved_earlier(spec)
    del earlier["groups"][0]["rule"]["threshold"]
    assert Spec(earlier) == spec


def rates(names, **more):
    spec = {"name": "sgd", "lr": 1, "layer_decay": {"rate": 0.5, "layers": "blocks.*", **more}}
    return [row.lr for row in explain(spec, dict.fromkeys(names, LAYER["kernel"]))]


@pytest.mark.parametrize(
    "late", ["decoder_embed", "class_embed", "bbox_embed.0", "decoder.pos_embed", "to_token.0"]
)
def test_layer_decay_does_not_guess_on_which_side_an_embedding_is(late):
    names = ["patch_embed.proj.weight", "blocks.0.weight", f"{late}.weight"]
    with pytest.raises(SpecError, match=f"{late}.weight may come before the layers or after"):
        rates(names)
    assert rates(names, before="patch_embed") == [0.25, 0.5, 1]


def test_layer_decay_knows_the_usual_inputs():
    names = ["cls_token", "embeddings.class_embedding", "decoder.embed_tokens.weight"]
    assert rates([*names, "decoder.blocks.0.weight"]) == [0.25, 0.25, 0.25, 0.5]


PLAIN = {"embedding": {"weight": np.ones((3, 2))}, "linear": {"weight": np.ones((2, 2))}}


def test_a_plain_trees_names_tell_its_roles():
    tree = PLAIN | {"ln_f": {"weight": np.ones(2)}}
    spec = {
        "name": "sgdw",
        "lr": 0.5,
        "weight_decay": {"value": 1, "exclude": ["embedding", "norm"]},
    }
    zeros = {name: {"weight": 0 * layer["weight"]} for name, layer in tree.items()}
    after = Optimizer(spec, tree).step(zeros)
    assert [after[name]["weight"].mean() for name in tree] == [1, 0.5, 1]


def test_a_name_alone_does_not_change_the_slots():
    spec = {"name": "muon", "weight_decay": {"value": 1, "exclude": "embedding"}}
    with pytest.warns(OptiframeWarning, match='embedding/weight"], "role": "embedding"'):
        Optimizer(spec, PLAIN)
    assert [(x.rule, x.weight_decay) for x in explain(spec, PLAIN)] == [("muon", 0), ("muon", 1)]
    spec["groups"] = [{"match": "embedding", "rule": "adamw"}]
    assert [row.rule for row in explain(spec, PLAIN)] == ["adamw", "muon"]


@pytest.mark.parametrize("form", ["{} = 1", "[{}]", "[[{}]]", "x = {{ {} = 1 }}"])
@pytest.mark.parametrize("part", ["a", '"a#"', " 'a' "])
def test_a_long_dotted_key_is_refused_before_it_is_parsed(form, part, tmp_path):
    # Only a check that comes first can speak of depth, since the last line is not TOML.
    (path := tmp_path / "deep.toml").write_text(form.format(".".join([part] * 2000)) + "\n=")
    with pytest.raises(SpecError, match="nested deeper than 32"):
        Spec(path)


def test_dots_in_toml_strings_and_comments_are_no_depth(tmp_path):
    dots = ".".join("a" * 50)
    text = f'name = "adamw" # {dots}\nweight_decay.exclude = ["{dots}", """\n{dots}"""]'
    (path := tmp_path / "dots.toml").write_text(text)
    assert Spec(path).weight_decay.exclude == (dots, dots)


def test_show_has_max_skips(capsys):
    main(["show", "sgd"])
    assert ["max_skips", "100"] in map(str.split, capsys.readouterr().out.splitlines())
