"""CI's selection of tests is up to date, and its rules cover the array operations."""

import sys

import pytest

import selection
from support import ROOT, make, run
from support.problem import GRADIENT_RULES, draw, full_chain


def test_each_named_test_exists():
    for file, tests in [*selection.LEFT_OUT.items(), *selection.TOO_SLOW_TO_INTERPRET.items()]:
        source = (ROOT / "tests" / file).read_text()
        assert [name for name in tests if source.count(f"def test_{name}") != 1] == [], file


def operations(rule):
    """The functions of `Ops` and of the step that a rule reaches."""
    found, (start, grads) = set(), draw(24)

    def note(frame, event, _):
        code = frame.f_code
        if "optiframe/base/ops.py" in code.co_filename or "optiframe/step/" in code.co_filename:
            found.add(frame.f_locals["name"] if code.co_name == "_apply" else code.co_name)

    optimizer = make("numpy", full_chain(rule), start)
    sys.setprofile(note)
    try:
        run(optimizer, grads)
    finally:
        sys.setprofile(None)
    return found


@pytest.mark.filterwarnings("ignore::optiframe.errors.OptiframeWarning")
def test_the_covering_rules_use_every_operation_that_any_rule_uses():
    used = {name: operations(rule) for name, rule in GRADIENT_RULES.items()}
    covered = set().union(*(used[name] for name in selection.COVERING))
    assert {"sqrt", "eigh"} < covered
    assert {name: found - covered for name, found in used.items() if found - covered} == {}
