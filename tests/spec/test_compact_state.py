"""The key `precision.state`, and what a slot declares for it."""

import numpy as np
import pytest

import optiframe
from optiframe import Slot, Spec, SpecError
from optiframe.errors import MethodError
from optiframe.rules import RULES
from support.problem import GRADIENT_RULES

SMALL = {"precision": {"state": "8bit"}}
WEIGHTS = {"w": np.ones((16, 256))}


def test_it_is_written_back_only_where_it_was_given():
    groups = [{"match": ["a"], "precision": {"state": "float32"}}, {"match": ["b"], "lr": 0.1}]
    data = Spec({"name": "adam", "groups": groups} | SMALL).to_dict()
    assert data["precision"]["state"] == "8bit" and Spec(data).to_dict() == data
    assert [x.get("precision") for x in data["groups"]] == [{"state": "float32"}, None]
    assert Spec("adam").to_dict()["precision"] == {"weights": "compensated"}


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"precision": {"state": "4bit"}}, r"precision\.state.*8bit"),
        ({"precision": "8bit"}, "precision.*'state'"),
        (
            {"groups": [{"match": "a", "precision": {"weights": "nearest"}}]},
            r"groups\[0\]\.precision",
        ),
        (
            {"groups": [{"match": "a", "rule": "ftrl"} | SMALL]},
            r"groups\[0\]\.precision\.state: ftrl",
        ),
        ({"name": "ftrl", "groups": [{"match": "a", "rule": "sgd"}]} | SMALL, "ftrl cannot"),
        ({"name": "rmsprop", "centered": True} | SMALL, "square_avg, grad_avg"),
    ],
)
def test_a_mistake_is_named(more, message):
    with pytest.raises(SpecError, match=message):
        Spec({"name": "adam"} | more)


@pytest.mark.parametrize("name", ["asgd", "cocob", "ftrl", "lbfgs", "schedule_free_sgd"])
def test_a_rule_whose_slots_must_all_stay_exact_is_refused(name):
    with pytest.raises(SpecError, match=f"{name} cannot have compact state"):
        Spec({"name": name} | SMALL)


def test_a_groups_rule_may_stay_exact_beside_compact_ones():
    spec = {"name": "adam", "groups": [{"match": "wide", "rule": "ftrl"}]} | SMALL
    rows = optiframe.explain(spec, {"w": np.ones((16, 256), "f"), "wide": np.ones((16, 256), "f")})
    assert [row.state_bytes for row in rows] == [16 * (2 * 256 + 4), 16 * 256 * 16]


@pytest.mark.parametrize("name", GRADIENT_RULES)
def test_each_shipped_slot_of_a_parameters_size_declares_its_kind(name):
    for slot in RULES[name]().slots((200, 300)).values():
        assert slot.shape is not None or slot.kind or slot.is_exact


def rule_with(**slots):
    @optiframe.register_rule("mine")
    class Mine(optiframe.Rule, frozen=True):
        def slots(self, shape):
            return slots

        def update(self, xp, p, g, s, k):
            return -k["lr"] * g, {
                name: x + g if x.shape == g.shape else x + 1 for name, x in s.items()
            }

    return {"name": "mine"} | SMALL


@pytest.mark.usefixtures("registries")
@pytest.mark.parametrize(
    ("slots", "error", "message"),
    [
        ({"m": Slot(kind="positive")}, MethodError, "'m' of w is declared positive"),
        ({"m": Slot(kind="unsigned")}, MethodError, "has the kind 'unsigned'"),
        ({"m": Slot("param", kind="signed"), "n": Slot()}, MethodError, "cannot be signed"),
        ({"m": Slot(kind="signed"), "m_codes": Slot()}, SpecError, "Rename it"),
    ],
)
def test_a_wrong_declaration_is_refused(slots, error, message):
    with pytest.raises(error, match=message):
        optiframe.Optimizer(rule_with(**slots), WEIGHTS).step(WEIGHTS)


@pytest.mark.usefixtures("registries")
def test_a_slot_with_a_shape_of_its_own_is_compact_too():
    optimizer = optiframe.Optimizer(rule_with(m=Slot(2.0, (8, 512), kind="positive")), WEIGHTS)
    optimizer.step(WEIGHTS)
    assert optiframe.explain(optimizer.spec, WEIGHTS)[0].state_bytes == 8 * (512 + 4)
    found = optimizer.state_dict()["params"]["w"]["slots"]["m"]
    np.testing.assert_array_equal(found, np.full((8, 512), 0x4040))  # The bits of 3.
