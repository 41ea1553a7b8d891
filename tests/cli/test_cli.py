import json

import numpy as np
import pytest

import optiframe
from optiframe.cli import main
from optiframe.parity import task
from support import ROOT


def test_parity_trains_on_every_framework(tmp_path, capsys):
    spec = optiframe.Spec(ROOT / "tests/data/spec_format_1.json").to_dict() | {"lr": 0.02}
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    assert (
        main(["parity", str(tmp_path / "spec.json"), "--json", "--plot", str(tmp_path / "a.png")])
        == 0
    )
    report = json.loads(capsys.readouterr().out)
    assert report["differences"].keys() == {"torch", "keras", "jax"}
    assert all(losses[-1] < 0.5 * losses[0] for losses in report["losses"].values())
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_parity_fails_past_the_tolerance(capsys):
    arguments = ["parity", "sac", "--backend", "torch", "--dtype", "float32", "--steps", "20"]
    assert main(arguments) == 0
    assert main([*arguments, "--tolerance", "1e-9"]) == 1
    assert "FAILED" in capsys.readouterr().out
    with pytest.raises(AssertionError, match="disagree"):
        optiframe.check_parity("sac", backends=["torch"], dtype="float32", tolerance=1e-9)


@pytest.mark.parametrize("name", ["muon", "soap", "adafactor", "lazyadam", "schedule_free_adamw"])
@pytest.mark.long
def test_rules_that_depend_on_layout_agree_on_a_real_network(name):
    # SOAP divides rounding errors by eps along the blank pixels; see docs/spec.md.
    spec = {"name": name, "eps": 1e-5} if name == "soap" else name
    assert len(optiframe.check_parity(spec, steps=25).differences) == 3


def test_parity_does_not_pass_on_a_network_that_stood_still():
    with pytest.raises(ValueError, match="did not move"):
        optiframe.check_parity({"name": "sgd", "lr": 0}, backends=["torch"])


def test_the_bundled_digits_are_scikit_learns():
    from sklearn.datasets import load_digits

    digits, (x, y) = load_digits(), next(task.batches(1, 0))
    labels = {
        tuple(image): label for image, label in zip(digits.data / 16, digits.target, strict=True)
    }
    np.testing.assert_array_equal([labels[tuple(image)] for image in x], y.argmax(1))


def test_show_prints_the_chain_in_order_and_plots(tmp_path, capsys):
    spec = str(ROOT / "tests/data/spec_format_1.json")
    assert main(["show", spec, "--plot", str(tmp_path / "a.svg"), "--steps", "7000"]) == 0
    stages = [line.split()[1] for line in capsys.readouterr().out.splitlines() if line[0].isdigit()]
    assert stages == [
        "accumulate",
        "on_nonfinite",
        "clip_norm",
        "clip_value",
        "weight_decay",
        "adamw",
        "lookahead",
        "moving_average",
    ]
    assert all(text in (tmp_path / "a.svg").read_text() for text in ("tokens", "<!-- 7000 -->"))
    assert main(["show", spec, "--json"]) == 0
    assert optiframe.Spec(json.loads(capsys.readouterr().out)) == optiframe.Spec(spec)


@pytest.mark.parametrize("arguments", [["show", "gtp2"], ["parity", "sac", "--backend", "troch"]])
def test_bad_input_gets_one_line_and_status_2(arguments, capsys):
    assert main(arguments) == 2
    assert "Did you mean" in capsys.readouterr().err
