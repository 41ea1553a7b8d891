"""The report of `compare`: its figures, its advice, and its forms."""

import json
import re
import sys

import keras
import numpy as np
import optax
import pytest
import torch

import optiframe
from optiframe.cli import main

SGD = {"name": "sgd", "lr": 0.1}


def compare(a, b, **options):
    return optiframe.compare(a, b, **{"steps": 8, "horizon": 24, "quiet": True} | options)


def test_the_step_the_tensor_and_the_gap():
    """From the fourth update on, one tensor's rate is 0 and not 0.1."""
    stops = {"schedule": "piecewise", "boundaries": [3], "values": [0.1, 0]}
    report = compare(SGD, SGD | {"groups": [{"match": "head/bias", "lr": stops}]})
    assert (report.first_step, report.first_tensor, report.causes) == (4, "head/bias", ["groups"])
    assert [name for name, gaps in report.gaps.items() if any(gaps)] == ["head/bias"]
    report = compare(SGD, SGD | {"lr": 0.075}, steps=1)
    assert report.gap == pytest.approx(0.25)
    assert "part at step 1" in str(report) and "25%" in str(report)


def test_shares_are_those_worked_out_by_hand():
    """One step is -lr g, times 0.5 for the rate and 0.8 for the group. Of the gap of 0.6, the rate
    closes 0.5 if it goes first and 0.4 if it goes second."""
    other = {"name": "sgd", "lr": 0.05, "groups": [{"match": "*", "lr_scale": 0.8}]}
    shares = {x.key: x.share for x in compare(SGD, other, steps=1).findings}
    assert shares == pytest.approx({"lr": 0.45 / 0.6, "groups": 0.15 / 0.6})
    assert list(shares) == ["lr", "groups"]


def test_tolerance():
    assert not compare(SGD, SGD | {"lr": 0.1001})
    assert compare(SGD, SGD | {"lr": 0.1001}, tolerance=2e-3)


def test_a_later_difference_is_said_beside_the_first():
    a, b = ({"schedule": "step", "peak": 0.1, "gamma": 0.5, "period": n} for n in (1000, 2000))
    report = compare(SGD | {"lr": a}, SGD | {"lr": b, "momentum": 0.5}, horizon=None)
    assert report.causes == ["momentum"]
    assert "also differ in lr, which first shows in step 1001" in str(report)


def test_nothing_moves():
    with pytest.raises(ValueError, match="neither side moved"):
        compare(SGD | {"lr": 0}, SGD | {"lr": 0})


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_weights_that_are_not_finite_never_agree():
    report = compare(optax.scale(np.nan), optax.scale(np.nan))
    assert report.first_step == 1 and "a and b do not stay finite" in str(report)


def test_as_an_assertion():
    compare(SGD, SGD).check()
    report = compare(SGD, SGD | {"momentum": 0.5})
    assert not report and "causes: ['momentum']" in repr(report)
    with pytest.raises(AssertionError, match=r"momentum: 0 in a, 0.5 in b\n.*set momentum to 0"):
        report.check()


@pytest.mark.parametrize(
    ("a", "make"),
    [
        ({"name": "rmsprop"}, lambda **k: optax.rmsprop(0.01, **k)),
        ({"name": "adamw", "eps_mode": "raw"}, keras.optimizers.AdamW),
        (
            {"name": "sgd", "momentum": 0.9, "nesterov": True},
            lambda **k: lambda params: torch.optim.SGD(params, **k),
        ),
    ],
    ids=["optax", "keras", "torch"],
)
def test_following_the_advice_closes_the_gap(a, make):
    fixes = [x.fix.removeprefix("in b, pass ") for x in compare(a, make()).findings]
    keywords = {key: x for fix in fixes for key, x in eval(f"dict({fix})").items()}
    assert len(keywords) == 2 and compare(a, make(**keywords))


@pytest.mark.long
def test_the_advice_covers_what_a_larger_cause_drowns():
    fixes = [x.key for x in compare({"name": "adagrad", "lr": 0.1}, optax.adagrad(0.1)).findings]
    assert fixes[0] == "initial_accumulator_value" and "eps_mode" in fixes


def test_advice_that_the_library_would_refuse_is_not_given():
    sgd = keras.optimizers.SGD
    (finding,) = compare(sgd(global_clipnorm=1.0), sgd(clipnorm=1.0)).findings
    assert finding.fix == "in b, pass global_clipnorm=1.0, clipnorm=None"
    (finding,) = compare(SGD, optax.scale(0.1)).findings
    assert "flip the sign" in finding.fix


@pytest.mark.long
def test_where_the_library_has_no_such_option_the_optiframe_line_closes_the_gap():
    def original(params):
        optimizer = torch.optim.AdamW(params, 0.01, (0.8, 0.9), 1e-7, 0.004)
        return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)

    report = compare(original, keras.optimizers.AdamW(0.01, 0.004, 0.8, 0.9))
    by_key = {x.key: x for x in report.findings}
    assert by_key["eps_mode"].fix == "Keras has no option for this"
    assert report.replacement.startswith("optiframe.to_keras(") and report.replacement in str(
        report
    )
    assert compare(original, eval(report.replacement))


@pytest.mark.parametrize(
    ("dialect", "a", "fix"),
    [
        ("torch", {"clip_norm": {"value": 1, "eps": 1e-6}}, "clip_grad_norm_(params, 1.0)"),
        ("optax", {"clip_norm": 1}, "optax.clip_by_global_norm(1.0)"),
        ("keras", {"clip_norm": 1}, "pass global_clipnorm=1.0"),
        ("optax", {"decoupled_weight_decay": 0.1}, "use adamw with weight_decay=0.1"),
        ("optax", {"weight_decay": {"value": 0.1, "mode": "l2"}}, "add_decayed_weights(0.1)"),
        ("torch", {"lookahead": True}, "torch has no option for this"),
        ("optax", {"lr": {"schedule": "linear", "peak": 1e-3, "steps": 9}}, "linear_schedule("),
    ],
)
def test_advice_is_in_the_librarys_words(dialect, a, fix):
    b = {"dialect": dialect, "name": "adam", "lr": 1e-3}
    rule = {key: getattr(optiframe.Spec(b).rule, key) for key in ("eps", "eps_mode")}
    (finding,) = compare({"name": "adam", **rule, **a}, b).findings
    assert fix in finding.fix


def test_the_progress_bar(monkeypatch, capsys):
    from optiframe.compare import verdict

    monkeypatch.setattr(verdict, "PATIENCE", 0)
    compare(SGD, SGD | {"momentum": 0.5})
    assert capsys.readouterr().err == ""
    compare(SGD, SGD | {"momentum": 0.5}, quiet=False)
    assert re.search("(?s)running.*looking for causes", capsys.readouterr().err)


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [*sys.path])
    (tmp_path / "port.py").write_text(
        "import torch\nprint('loading')\n"
        "model = torch.nn.Linear(2, 3)\n"
        "optimizer = torch.optim.AdamW(model.parameters())\n"
        "broken = lambda params: params.missing\n"
    )
    assert main(["diff", "adamw", "port.py:optimizer", "--steps", "5"]) == 0
    assert "They agree in every step" in capsys.readouterr().out
    assert main(["diff", "adamw", "port.py:optimizer", "--horizon", "5"]) == 0
    assert "They agree over 5 steps" in capsys.readouterr().out
    command = ["diff", "adam", "port.py:optimizer", "--model", "port.py:model", "--steps", "5"]
    assert main([*command, "--json", "--plot", "gap.svg"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert (report["passed"], report["causes"]) == (False, ["weight_decay"])
    assert list(report["gaps"]) == ["weight", "bias"]
    assert all(x in (tmp_path / "gap.svg").read_text() for x in ("tolerance", "weight_decay"))
    assert main([*command, "--tolerance", "0.5", "--horizon", "5"]) == 0
    for side, message in [
        ("port.py", "FILE.py:NAME"),
        ("port.py:optimiser", "'optimizer'?"),
        ("port.py:broken", "no attribute"),
    ]:
        assert main(["diff", "adam", side]) == 2
        assert message in capsys.readouterr().err
