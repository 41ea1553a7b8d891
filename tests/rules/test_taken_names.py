"""A program that had a rule or an option of some name before optiframe did keeps its own."""

import numpy as np
import optax
import pytest

import optiframe
from optiframe import CheckpointError, Spec, SpecError
from optiframe.rules import RULES
from support import make, native, run


@pytest.fixture(autouse=True)
def registry():
    before = dict(RULES)
    yield
    RULES.clear()
    RULES.update(before)


def register(name):
    @optiframe.register_rule(name)
    class Mine(optiframe.Rule, frozen=True):
        cautious: float = 1.0
        multi_step: int = 1
        sam: str = "mine"

        def update(self, xp, p, g, s, k):
            return -self.cautious * self.multi_step * g, {}

    return Mine


@pytest.mark.parametrize("name", ["adabelief", "ada_belief", "lbfgs", "rprop", "mine"])
def test_the_programs_own_rule_and_options_run(name, tmp_path):
    cls, rate = register(name), {"schedule": "constant", "value": 1}
    Spec({"name": name, "lr": rate, "cautious": 2, "multi_step": 3}).save(tmp_path / "spec.json")
    optimizer = make("torch", tmp_path / "spec.json", {"w": 0})
    assert type(optimizer.spec.rule) is cls
    assert run(optimizer, [{"w": 1}])["w"] == -6


def test_it_is_never_taken_for_a_librarys_rule():
    register("adabelief")
    with pytest.raises(SpecError, match="registered its own adabelief"):
        Spec({"dialect": "optax", "name": "adabelief", "learning_rate": 0.1})
    with pytest.raises(SpecError, match="no equal of this program's adabelief"):
        optiframe.to_stock("adabelief", "optax")
    optimizer = make("jax", "adabelief", {"w": [0]}, "float32")
    with pytest.raises(CheckpointError, match="this program's own adabelief"):
        optimizer.adopt(optax.adabelief(0.1).init({"w": np.zeros(1)}))


def test_a_second_rule_of_that_name_is_refused():
    cls = register("yogi")
    with pytest.raises(ValueError, match="taken by"):
        optiframe.register_rule("yogi")(type("Another", (cls,), {}))


def test_a_programs_own_keys_in_a_param_group_stay_its_own():
    weight = native("torch", 1)
    with pytest.raises(optiframe.SpecError, match="give it another name"):
        optiframe.to_torch("adagrad", [{"params": [weight], "sam": True}])
    optimizer = optiframe.to_torch("adagrad", [{"params": [weight], "l1": 9.0}])
    weight.backward()
    optimizer.step()
    assert weight.item() == pytest.approx(0.99)
