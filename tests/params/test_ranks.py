"""Selectors by the number of axes."""

import numpy as np
import pytest

from optiframe import Spec, SpecError, explain

PARAMS = {name: np.zeros((2,) * rank) for rank, name in enumerate(["s", "v", "m", "cube"])}


def frozen(selector, params=PARAMS, **more):
    spec = {"name": "sgd", "groups": [{"match": selector, "lr_scale": 0}], **more}
    return {row.name for row in explain(spec, params) if not row.lr}


@pytest.mark.parametrize(
    ("selector", "names"),
    [("rank:<2", {"s", "v"}), ("rank:2", {"m"}), ("rank:>2", {"cube"}), ("rank:7", set())],
)
def test_a_rank_selects_and_may_find_nothing(selector, names):
    assert frozen(selector) == names


def test_a_stack_has_the_rank_of_its_slices():
    assert frozen("rank:2", parameters=[{"match": "cube", "stacked": 1}]) == {"m", "cube"}


def test_a_rank_needs_no_names():
    assert frozen("rank:1", list(PARAMS.values())) == {"1"}


@pytest.mark.parametrize("selector", ["rank:", "rank:<=2", "rank:two", "rank:-1"])
def test_a_bad_rank_is_refused(selector):
    with pytest.raises(SpecError, match="as in rank:2"):
        Spec({"name": "adamw", "weight_decay": {"exclude": selector}})
