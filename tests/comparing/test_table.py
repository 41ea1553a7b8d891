"""`compare` on each pair of the table in docs/porting.md, with the libraries' own optimizers."""

import functools
import re
import runpy

import keras
import optax
import pytest
import torch

import optiframe
from support import ROOT

SCRIPT = runpy.run_path(str(ROOT / "benchmarks/stock_differences.py"))
COLUMNS = [("keras", "equal"), ("optax", "equal"), ("keras", "defaults"), ("optax", "defaults")]
# From the libraries' sources, largest first.
CAUSES = {
    ("Adam", "keras", "equal"): ["eps_mode"],
    ("Adam", "keras", "defaults"): ["eps_mode", "eps"],
    ("AdamW", "keras", "equal"): ["eps_mode"],
    ("AdamW", "keras", "defaults"): ["eps_mode", "eps", "weight_decay"],
    ("AdamW", "optax", "defaults"): ["weight_decay"],
    ("Adamax", "keras", "equal"): ["eps_mode"],
    ("Adamax", "keras", "defaults"): ["eps", "eps_mode"],
    ("NAdam", "keras", "equal"): ["momentum_decay"],
    ("NAdam", "optax", "equal"): ["constant_momentum"],
    ("NAdam", "keras", "defaults"): ["momentum_decay", "eps"],
    ("NAdam", "optax", "defaults"): ["constant_momentum"],
    ("Adadelta", "keras", "defaults"): ["eps", "rho"],
    ("Adagrad", "keras", "equal"): ["eps_mode"],
    ("Adagrad", "optax", "equal"): ["eps_mode"],
    ("Adagrad", "keras", "defaults"): ["initial_accumulator_value", "eps_mode", "eps"],
    ("Adagrad", "optax", "defaults"): ["initial_accumulator_value", "eps_mode", "eps"],
    ("RMSprop", "keras", "equal"): ["eps_mode"],
    ("RMSprop", "optax", "equal"): ["eps_mode"],
    ("RMSprop", "keras", "defaults"): ["alpha", "eps_mode", "eps"],
    ("RMSprop", "optax", "defaults"): ["alpha", "eps_mode"],
}


def cells():
    page = (ROOT / "docs/porting.md").read_text()
    for names, equal in SCRIPT["ALGORITHMS"].items():
        row = re.search(rf"^\| {names[0]} \| (.*) \|$", page, re.MULTILINE)[1].split(" | ")
        for (library, settings), cell in zip(COLUMNS, row, strict=True):
            keywords = equal if settings == "equal" else [{}] * 3
            key = (names[0], library, settings)
            yield pytest.param(key, names, keywords, cell == "same", id="-".join(key))


@pytest.mark.long
@pytest.mark.parametrize(("key", "names", "keywords", "is_same"), list(cells()))
def test_each_pair(key, names, keywords, is_same):
    module, at = {"keras": (keras.optimizers, 1), "optax": (optax, 2)}[key[1]]
    original = functools.partial(getattr(torch.optim, names[0]), lr=SCRIPT["LR"], **keywords[0])
    port = getattr(module, names[at])(learning_rate=SCRIPT["LR"], **keywords[at])
    report = optiframe.compare(original, port, quiet=True, horizon=200)
    assert (report.passed, report.unexplained) == (is_same, 0)
    expected = [] if is_same else CAUSES[key]
    assert (report.causes[:1], sorted(report.causes)) == (expected[:1], sorted(expected))
