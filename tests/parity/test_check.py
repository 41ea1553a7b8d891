"""`check_parity` on its own network."""

import numpy as np
import pytest
import yaml

import optiframe
import support
from optiframe.cli import main
from optiframe.dialects.curves import value_at
from optiframe.parity import measure, task
from optiframe.rules import RULES, Rule, register_rule


@pytest.mark.parametrize("name", ["muon", "soap", "adafactor", "lazyadam", "schedule_free_adamw"])
@pytest.mark.long
def test_rules_that_depend_on_layout_agree_on_a_real_network(name):
    # SOAP divides rounding errors by eps along the blank pixels, as its docstring says.
    spec = {"name": name, "eps": 1e-5} if name == "soap" else name
    assert len(optiframe.check_parity(spec, steps=25, tolerance=1e-8).differences) == 3


@pytest.mark.parametrize("name", sorted({*RULES, *optiframe.presets()}))
@pytest.mark.long
def test_every_rule_and_preset_passes_with_its_defaults(name, capsys):
    """On torch; OPTIFRAME_TEST_EXHAUSTIVE=1 adds Keras and JAX."""
    assert main(["parity", name, *["--backend", "torch"] * (not support.EXHAUSTIVE)]) == 0
    is_widened = "Rounding alone" in capsys.readouterr().out
    assert is_widened == (name in ("soap", "natural_gradient")) or name == "lbfgs"


def test_a_rule_that_amplifies_rounding_is_judged_against_it():
    report = optiframe.check_parity("soap", backends=["torch"], steps=30)
    assert 1e-8 < report.differences["torch"] < report.tolerance < 1e-5
    assert "Rounding alone moves this spec's reference" in str(report)
    assert not measure("soap", ["torch"], 30, "float64", 1e-8).passed


def test_a_run_ends_before_rounding_leads_it_astray():
    report = optiframe.check_parity("lbfgs", backends=["torch"])
    assert report.tolerance < 1e-4
    assert f"ends after step {len(report.losses['numpy'])}" in str(report)


def test_a_backends_mistake_does_not_pass_for_rounding():
    class Uneven(Rule, frozen=True):
        def update(self, xp, p, g, s, k):
            return -(0.1 if isinstance(g, np.ndarray) else 0.100001) * g, {}

    register_rule("uneven")(Uneven)
    try:
        assert not measure("uneven", ["jax"], 5, "float64", None).passed
    finally:
        del RULES["uneven"]


WARMING = {"name": "warmup_cosine_decay_schedule", "init_value": 0, "peak_value": 6e-4}
WARMING |= {"warmup_steps": 5000, "decay_steps": 9000}
IN_TOKENS = {"schedule": "constant", "peak": 6e-4, "warmup_steps": 10**7, "unit": "tokens"}
IN_PARTS = {
    "schedule": "sequence",
    "of": [{"schedule": "linear", "peak": 0, "end": 6e-4, "steps": 5000}, 6e-4],
    "boundaries": [5000],
}


@pytest.mark.parametrize(
    "spec",
    [
        "gpt2",
        {"dialect": "optax", "name": "adam", "learning_rate": WARMING},
        {"name": "adam", "lr": IN_TOKENS},
        {"name": "adam", "lr": IN_PARTS},
    ],
)
def test_it_gets_past_a_long_warm_up(spec):
    report = optiframe.check_parity(spec, backends=["torch"], steps=60)
    assert report.losses["torch"][-1] < 0.8 * report.losses["torch"][0]
    assert "to get past its warm-up" in str(report)


def test_the_gpt2_preset_says_how_to_get_nanogpts_rates():
    line = (support.ROOT / "specs/gpt2.yaml").read_text().partition("extend this with ")[2]
    rate = optiframe.Spec({"extends": "gpt2", **yaml.safe_load(line.partition(".\n")[0])}).lr
    expected = {0: 6e-4 / 2001, 1999: 6e-4 * 2000 / 2001, 2000: 6e-4, 301000: 3.3e-4, 600000: 6e-5}
    assert {n: value_at(rate, n) for n in expected} == pytest.approx(expected, rel=1e-12)


def test_it_does_not_pass_on_a_network_that_stood_still():
    with pytest.raises(ValueError, match="did not move"):
        optiframe.check_parity({"name": "sgd", "lr": 0}, backends=["torch"])


def test_the_bundled_digits_are_scikit_learns():
    from sklearn.datasets import load_digits

    digits, (x, y) = load_digits(), next(task.batches(1, 0))
    labels = {
        tuple(image): label for image, label in zip(digits.data / 16, digits.target, strict=True)
    }
    np.testing.assert_array_equal([labels[tuple(image)] for image in x], y.argmax(1))


def test_a_backend_keeps_its_colour_and_the_legend_covers_nothing(monkeypatch):
    figures = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda self, _: figures.append(self))
    optiframe.check_parity("sac", backends=["torch"], steps=3).plot("unused.png")
    (figure,) = figures
    figure.draw_without_rendering()
    losses, gaps = figure.axes
    assert losses.lines[1].get_color() == gaps.lines[0].get_color() != losses.lines[0].get_color()
    assert list(gaps.lines[1].get_ydata()) == [1e-8, 1e-8]
    legend = figure.legends[0].get_window_extent()
    assert not any(legend.overlaps(axes.get_tightbbox()) for axes in figure.axes)
