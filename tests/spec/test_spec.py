import copy
import json
import pickle
import re

import numpy as np
import pytest

import optiframe
from optiframe import Spec, SpecError
from optiframe.spec import files, schema
from support import ROOT
from support.losses import SPECS as SOLVERS
from support.problem import FURTHER_STAGES, GRADIENT_RULES, full_chain
from support.schedules import EXAMPLES

CLEAN = {"name": "adamw", "lr": 0.001, "betas": [0.9, 0.95], "accumulate": 10}
YAML = "name: adamw\nlr: 1e-3\nbetas: [0.9, 0.95]\naccumulate: 10\n"
NO_BREAK = "\N{NO-BREAK SPACE}"
SAMPLES = [
    *optiframe.presets(),
    *(full_chain(rule) for rule in GRADIENT_RULES.values()),
    *SOLVERS.values(),
    {"name": "adam", **FURTHER_STAGES},
    *({"name": "sgd", "lr": schedule} for schedule in EXAMPLES.values()),
    {"name": "adamw", "weight_decay": None},
    {"name": "sgd", "groups": [{"match": "a", "rule": "adamw"}, {"match": "b", "weight_decay": 0}]},
]


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: str(sample)[:40])
def test_round_trips(sample, tmp_path):
    spec = Spec(sample)
    assert json.loads(json.dumps(spec.to_dict())) == spec.to_dict()
    assert pickle.loads(pickle.dumps(spec)) == copy.deepcopy(spec) == spec
    for ending in ("json", "yaml", "toml"):
        spec.save(tmp_path / f"spec.{ending}")
        assert Spec.load(tmp_path / f"spec.{ending}") == spec


def test_a_saved_spec_of_format_1_opens_whole():
    path = ROOT / "tests/data/spec_format_1.json"

    def within(old, new):  # Later releases may add keys.
        if isinstance(old, dict):
            return all(within(value, new[key]) for key, value in old.items() if key != "format")
        return all(map(within, old, new)) if isinstance(old, list) else old == new

    assert within(json.loads(path.read_text()), Spec(path).to_dict())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.yaml", YAML.encode()),
        ("a.YML", b"\xef\xbb\xbf" + YAML.replace("\n", "\r\n").encode()),
        ("a.yaml", YAML.encode("utf-16")),
        ("a.yaml", ("# 히스토리\n" + YAML).encode("utf-16")),
        ("a.yaml", f"# pasted{NO_BREAK}here\n{YAML}".encode()),
        ("a.yaml", YAML.replace("[0.9, 0.95]", "(0.9, 0.95)").encode()),
        ("a.yaml", b"{name: adamw, betas: (0.9, 0.95), lr: 1e-3, accumulate: 10}"),
        ("a.yaml", b"{name: adamw, lr: 1e-3, accumulate: 10, betas: (0.9,0.95,)}"),
        ("a.yaml", YAML.replace("adamw", "AdamW").replace("lr", "learning_rate").encode()),
        ("a.yaml", YAML.replace("adamw", "adam_w").replace("10", "010").encode()),
        ("a.yaml", YAML.replace("10", "1e1").encode()),
        ("a.yaml", b"<<: &base {name: adamw, lr: 5}\n" + YAML.partition("\n")[2].encode()),
        ("a.json", b"\xef\xbb\xbf" + json.dumps({"$schema": "x", **CLEAN}).encode()),
        (
            "a.toml",
            b'\xef\xbb\xbfname = "AdamW"\r\nlr = 1e-3\r\n'
            b"betas = [0.9, 0.95]\r\naccumulate = 10\r\n",
        ),
    ],
)
def test_files_as_people_type_them(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert Spec(tmp_path / name) == Spec(CLEAN)


@pytest.mark.parametrize("reader", [Spec, optiframe.from_native])
@pytest.mark.parametrize(
    ("name", "content", "encoding", "line"),
    [
        ("a.yaml", "name: adamw\nlr:~1e-3\n", "utf-8", 2),
        ("a.yaml", "# 히스토리\nname: adamw\nlr:~1e-3\n", "utf-16", 3),
        ("a.yaml", "name: adamw\nlr: 1e-3~\n", "utf-8", 2),
        ("a.yaml", "optimizer:\n  _target_: torch.optim.SGD\n~~momentum: 0.9\n", "utf-8", 3),
        ("a.yaml", "name: adam\ngroups:\n- {match: [a~], frozen: true}\n", "utf-8", 3),
        ("a.json", '{\n~~"name": "adamw"}', "utf-8", 2),
        ("a.json", '{"name~": "adamw"}', "utf-8", 1),
        ("a.toml", 'name = "adamw"\nlr =~1e-3\n', "utf-8", 2),
    ],
)
def test_a_no_break_space_is_named(reader, name, content, encoding, line, tmp_path):
    (tmp_path / name).write_text(content.replace("~", NO_BREAK), encoding)
    with pytest.raises(SpecError, match=f"{name}: .*no-break space .* on line {line}"):
        reader(tmp_path / name)


@pytest.mark.parametrize("name", ["a.json", "a.yaml"])
def test_an_escaped_no_break_space_is_kept(name, tmp_path):
    spec = Spec({"name": "sgd", "groups": [{"match": f"re:a{NO_BREAK}b", "frozen": True}]})
    spec.save(tmp_path / name)
    assert Spec(tmp_path / name) == spec


def test_a_tuple_of_three_inside_braces(tmp_path):
    (tmp_path / "a.yaml").write_text("{name: muon, ns_coefficients: (3, -4.5, 2), lr: 1}")
    assert Spec(tmp_path / "a.yaml").rule.ns_coefficients == (3, -4.5, 2)


def test_other_mappings_and_numbers():
    from omegaconf import OmegaConf

    config = OmegaConf.create({"rate": 0.001, "optimizer": CLEAN | {"lr": "${rate}"}})
    assert Spec(config.optimizer) == Spec(CLEAN)
    assert Spec(CLEAN | {"betas": np.array([0.9, 0.95]), "accumulate": np.int64(10)}) == Spec(CLEAN)


def cosine(**options):
    return {"lr": {"schedule": "cosine", "peak": 1, "steps": 10, **options}}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"name": "adma"}, "name: got 'adma', expected one of .* Did you mean 'adam'"),
        ({"lr": "fast"}, "lr: got 'fast', expected a finite number >= 0"),
        ({"lr": "0,001"}, "decimal point"),
        ({"lr": float("nan")}, "lr: got nan"),
        ({"lr": True}, "lr: got True"),
        ({"lr": 10**400}, "lr: too large"),
        ({"betas": "0.9 0.99"}, "square brackets"),
        ({"betas": "(" + "111," * 200}, "square brackets"),
        ({"lr": 1, "learning_rate": 1}, "given twice"),
        ({"betas": [0.9, 1]}, r"betas\[1\]: got 1, expected a finite number >= 0 and < 1"),
        ({"momentum": 0.9}, "momentum: got 0.9, expected no such key: adam takes"),
        ({"clipnrom": 1}, "Did you mean 'clip_norm'"),
        ({"clip_norm": 0}, "Libraries disagree"),
        ({"clip_norm": {"value": 0.0}}, "clip_norm.value: .*Libraries disagree"),
        ({"clip_value": -1}, "clip_value: got -1"),
        ({"weight_decay": 0.1}, "ambiguous on adam.*mode: l2.*mode: decoupled"),
        ({"weight_decay": {"value": 1, "mode": "in_trust_ratio"}}, "no trust ratio"),
        ({"weight_decay": 0.1, "decoupled_weight_decay": 0.1}, "only one of the two"),
        ({"decoupled_weight_decay": {"value": 1, "exclude": "bias, norm"}}, "List several"),
        ({"lookahead": 6}, "true, false or a dict"),
        ({"lookahead": {"period": 2.5}}, "lookahead.period: got 2.5, expected a whole number"),
        ({"moving_average": {"decay": 2}}, "moving_average.decay: got 2"),
        ({"moving_average": {"debias": True}}, "debias needs init: zero"),
        ({"groups": [{"frozen": True}]}, r"groups\[0\].match"),
        ({"groups": [{"match": "re:("}]}, "regular expression"),
        ({"groups": [{"match": "a", "rule": {"name": "sgd", "lr": 1}}]}, r"groups\[0\].rule.lr"),
        ({"name": "ranger", "lookahead": False}, "part of ranger"),
        ({"name": "sgd", "nesterov": True}, "nesterov needs a momentum"),
        ({"on_nonfinite": "skp"}, "Did you mean 'skip'"),
        ({"format": 2}, "Upgrade optiframe"),
        ({"lr": {"peak": 1}}, "with 'schedule'"),
        ({"lr": {"schedule": "cosine", "peak": 1}}, "lr.steps: missing"),
        (cosine(warmup_steps=10), "includes the warm-up"),
        (cosine(end=-1), "The schedule reaches that value"),
        (cosine(min=2, max=1), "is above max"),
        (cosine(warmup=3), "lr.warmup: .*Did you mean 'warmup_st"),
    ],
)
def test_errors_name_the_cause(change, message):
    with pytest.raises(SpecError, match=message):
        Spec({"name": "adam"} | change)


BOMB = "a0: &a0 [1, 1]\n" + "".join(
    f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(25)
)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", "name: adam\nlr: 1\nlr: 2", "duplicate key 'lr' on line 3"),
        ("a.json", '{"name": "adam", "lr": 1, "lr": 2}', "duplicate key 'lr'"),
        ("a.toml", 'name = "adam"\nlr = 1\nlr = 2\n', "line 3"),
        ("a.json", '{"name": "adam", "lr": NaN}', "lr: got nan"),
        ("a.json", '{"name": "adam",}', "not valid JSON"),
        ("a.yaml", "name: adam\naccumulate: 1:30", "got '1:30'"),
        ("a.yaml", "{name: muon, a: (0.8, 0.9), b: (0.7, 0.9)}", "duplicate .*square brackets"),
        ("a.yaml", "{name: adam, betas: (0.9, fast)}", "square brackets"),
        ("a.yaml", "# nothing", "empty"),
        ("a.yaml", "- adam", "expected a dict"),
        ("a.yaml", "name: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("a.yaml", "#" * 1_000_001, "larger than 1 MB"),
        ("a.yaml", "[" * 100_000, "nest"),
        ("a.json", "[" * 100_000, "nested deeper than 32"),
        ("a.json", "[" * 40 + "]" * 40, "nested deeper than 32"),
        ("a.yaml", "a: &a [*a]", "nested deeper than 32"),
        ("a.yaml", BOMB, "aliases"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_files(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(SpecError, match=f"{re.escape(name)}: .*{message}"):
        Spec(tmp_path / name)


def test_unknown_names_and_paths(tmp_path):
    with pytest.raises(SpecError, match="Did you mean 'gpt2'"):
        Spec("gtp2")
    with pytest.raises(SpecError, match="No such file"):
        Spec(tmp_path / "none.yaml")


def test_a_spec_is_frozen():
    with pytest.raises(AttributeError):
        Spec("adam").lr = 1


@pytest.mark.parametrize("name", optiframe.presets())
def test_presets_name_their_source(name):
    assert "# Source: " in (files.PRESETS / f"{name}.yaml").read_text()


def test_the_schema_is_current_and_agrees_with_the_reader():
    import jsonschema

    shipped = json.loads((files.PRESETS / "schema.json").read_text())
    assert shipped == schema.build(), "run: python -m optiframe.spec.schema > specs/schema.json"
    validator = jsonschema.Draft202012Validator(shipped)
    for sample in SAMPLES:
        validator.validate(files.resolve(sample) if isinstance(sample, str) else sample)
        validator.validate(Spec(sample).to_dict())
    for change in (
        {"momentum": 0.9},
        {"clip_norm": 0},
        {"betas": [0.9, 1]},
        cosine(warmup=3),
        {"name": "x"},
    ):
        assert not validator.is_valid({"name": "adam"} | change)
