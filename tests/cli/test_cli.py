import json

import pytest

import optiframe
from optiframe.cli import main
from support import ROOT


@pytest.mark.long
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


def test_help_leads_to_the_rules_and_presets(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    assert "`optiframe list`" in capsys.readouterr().out
    assert main(["list"]) == 0
    names = capsys.readouterr().out.replace(",", " ").split()
    assert {*optiframe.presets(), "adamw", "soap", "cosine", "lookahead", "tfa"} <= {*names}
    for name in names[: names.index("For")]:
        assert name.endswith(":") or main(["list", name]) == 0
    assert "eps_mode: outside/raw" in capsys.readouterr().out
    assert main(["list", "adamm"]) == 2
