"""`optiframe convert`."""

import json

import pytest

from optiframe import Spec
from optiframe.cli import main


@pytest.fixture
def convert(tmp_path, capsys):
    def run(text, *arguments):
        (tmp_path / "in.yaml").write_text(text)
        status = main(["convert", *arguments, str(tmp_path / "in.yaml")])
        out, err = capsys.readouterr()
        return status, json.loads(out) if out else None, err

    return run


def test_an_exact_port_spells_out_the_defaults_that_differ(convert):
    status, config, err = convert("name: AdamW\nlr: 3e-4", "--from", "torch", "--to", "optax")
    assert (status, err) == (0, "")
    shared = {"learning_rate": 3e-4, "b1": 0.9, "b2": 0.999, "eps": 1e-8, "weight_decay": 0.01}
    assert config == {"name": "adamw", **shared}


def test_an_inexact_port_says_where_the_arithmetic_differs_and_writes_nothing(convert):
    arguments = ("name: Adam\nweight_decay: 0.1", "--from", "torch", "--to", "keras")
    status, config, err = convert(*arguments)
    assert (status, config) == (1, None)
    assert "before bias correction" in err
    assert "added to the gradient" in err
    status, config, again = convert(*arguments, "--nearest")
    assert (status, config["class_name"], config["config"]["epsilon"]) == (0, "Adam", 1e-8)
    assert "before bias correction" in again


def test_differences_that_do_not_show_yet_are_noted(convert):
    text = "name: SGDW\nlearning_rate: 0.1\nmomentum: 0.9\nweight_decay: 0.001"
    status, config, err = convert(text, "--from", "tfa", "--to", "keras")
    assert (status, config["config"]["weight_decay"]) == (0, pytest.approx(0.01))
    assert "note: weight_decay.mode: unscaled" in err
    _, _, err = convert("name: SGD\nmomentum: 0.9", "--from", "keras", "--to", "torch")
    assert "as long as the rate never changes" in err


def test_tensorforces_implied_clipping_is_written_out(convert):
    status, config, err = convert("type: adam", "--from", "tensorforce", "--to", "keras")
    assert (status, config["config"]["global_clipnorm"]) == (0, 1.0)
    assert "non-finite" in err


def test_the_default_target_is_a_spec_and_a_file_can_be_written(convert, tmp_path):
    status, config, _ = convert(
        "dialect: tensorforce\ntype: adam", "-o", str(tmp_path / "out.toml")
    )
    assert (status, config) == (0, None)
    assert Spec(tmp_path / "out.toml") == Spec({"dialect": "tensorforce", "type": "adam"})


@pytest.mark.parametrize(
    ("text", "arguments", "status", "message"),
    [
        ("name: lion", ["--to", "torch", "--nearest"], 1, "torch has no lion"),
        ("name: Adam\nbeta_1: 0.5", ["--to", "torch"], 2, "add dialect: keras"),
        ("dialect: keras\nname: Adam", ["--from", "torch"], 2, "but --from is 'torch'"),
        ("[1, 2]", ["--from", "torch"], 2, "expected a dict"),
    ],
)
def test_failures_have_a_status_and_a_reason(convert, text, arguments, status, message):
    result = convert(text, *arguments)
    assert result[:2] == (status, None)
    assert message in result[2]


def test_another_way_to_count_is_noted_where_it_can_show(convert):
    status, _, err = convert("name: Adamax", "--from", "torch", "--to", "tensorforce", "--nearest")
    assert status == 0 and "note: count: per_parameter here, but shared" in err
    assert "count" not in convert("name: SGD", "--from", "torch", "--to", "keras")[2]
