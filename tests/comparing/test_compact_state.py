"""A difference in `precision.state` is named, and never passes for agreement."""

import numpy as np
import optax
import pytest

import optiframe

ADAM = {"name": "adam", "lr": 0.01}
BFLOAT16, EIGHT_BITS = (ADAM | {"precision": {"state": x}} for x in ("bfloat16", "8bit"))


def compare(a, b, params=None):
    return optiframe.compare(a, b, params, steps=8, horizon=20, quiet=True)


def test_it_is_a_cause_beside_others():
    report = compare(BFLOAT16, ADAM | {"eps": 1e-5})
    assert {x.key: x.fix for x in report.findings} == {
        "eps": "in b, set eps to 1e-08",
        "precision.state": "in b, set precision.state to bfloat16",
    }
    assert compare(BFLOAT16, ADAM | {"precision": {"state": "bfloat16", "weights": "nearest"}})


def test_a_groups_precision_is_a_cause():
    grouped = ADAM | {"groups": [{"match": "kernel", "precision": {"state": "bfloat16"}}]}
    (finding,) = compare(grouped, ADAM).findings
    assert finding.key == "groups"
    assert "precision: {state: bfloat16}" in finding.difference


def test_the_line_that_replaces_a_stock_optimizer_keeps_it():
    report = compare(BFLOAT16, optax.adam(0.01))
    assert [(x.key, x.fix) for x in report.findings] == [
        ("precision.state", "optax has no option for this")
    ]
    assert report.replacement == f"optiframe.to_optax({BFLOAT16})"
    assert compare(ADAM, optax.adam(0.02, b1=0.5)).replacement == f"optiframe.to_optax({ADAM})"


def test_it_is_found_in_a_chain_that_cannot_be_read():
    report = compare(optax.chain(optiframe.to_optax(BFLOAT16)), ADAM)
    assert [(x.key, x.a) for x in report.findings] == [("precision.state", "bfloat16")]


def test_8_bits_are_told_from_bfloat16_only_on_large_tensors():
    with pytest.raises(ValueError, match=r"differ in precision\.state.*Pass your model"):
        compare(EIGHT_BITS, BFLOAT16)
    report = compare(EIGHT_BITS, BFLOAT16, {"kernel": np.zeros((128, 256))})
    assert not report
    assert "precision.state" in str(report)
