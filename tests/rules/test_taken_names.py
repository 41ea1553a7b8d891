"""A rule's name or option that is taken is an error, unless the rule replaces the other."""

import pickle

import numpy as np
import optax
import pytest
import torch

import optiframe
from optiframe import CheckpointError, Spec, SpecError
from optiframe.rules.base import RULES, SPEC_KEYS, STAGES
from optiframe.spec import chain_keys
from support import make, native, run

pytestmark = pytest.mark.usefixtures("registries")


def register(name, **options):
    @optiframe.register_rule(name, **options)
    class Mine(optiframe.Rule, frozen=True):
        gain: float = 1.0

        def update(self, xp, p, g, s, k):
            return -self.gain * g, {}

    return Mine


@pytest.mark.parametrize("name", ["adabelief", "ada_belief", "adam", "lbfgs", "rprop"])
def test_a_taken_name_needs_replace(name, tmp_path):
    before = dict(RULES)
    with pytest.raises(ValueError, match=r"is taken by .* replace=True"):
        register(name)
    assert before == RULES
    cls, rate = register(name, replace=True), {"schedule": "constant", "value": 1}
    assert len(RULES) == len(before)
    Spec({"name": name, "lr": rate, "gain": 6}).save(tmp_path / "spec.json")
    optimizer = make("torch", tmp_path / "spec.json", {"w": 0})
    assert type(optimizer.spec.rule) is cls
    assert run(optimizer, [{"w": 1}])["w"] == -6


def test_only_the_same_definition_may_be_registered_again():
    register("mine")
    cls = register("mine")
    assert RULES["mine"] is cls
    with pytest.raises(ValueError, match="taken by"):
        optiframe.register_rule("mine")(type("Another", (cls,), {}))


def test_a_shipped_class_keeps_its_name():
    lion = RULES["lion"]
    with pytest.raises(ValueError, match="register a subclass"):
        optiframe.register_rule("adam", replace=True)(lion)
    register("lion", replace=True)
    optiframe.register_rule("lion", replace=True)(lion)
    assert type(Spec("lion").rule) is lion


def test_a_second_name_for_a_class_leaves_its_first():
    optiframe.register_rule("also_lion")(RULES["lion"])
    assert Spec("also_lion") == Spec("lion")
    assert Spec("also_lion").name == "lion"


def test_no_option_may_be_named_like_a_key_of_the_spec():
    beside_the_chain = {"name", "dialect", "format", "extends", "params", "learning_rate"}
    assert {*chain_keys(), *beside_the_chain} == {*SPEC_KEYS, *STAGES}
    for key in (*SPEC_KEYS, *STAGES):
        cls = type("Mine", (RULES["sgd"],), {"__annotations__": {key: float}, key: 1.0})
        with pytest.raises(ValueError, match=f"'{key}'.* belong to the chain"):
            optiframe.register_rule("mine", replace=True)(cls)


def test_a_replacement_is_never_taken_for_a_librarys_rule():
    register("adam", replace=True)
    with pytest.raises(SpecError, match="registered its own adam"):
        Spec({"dialect": "optax", "name": "adam", "learning_rate": 0.1})
    with pytest.raises(SpecError, match="no equal of this program's adam"):
        optiframe.to_stock("adam", "optax")
    optimizer = make("jax", "adam", {"w": [0]}, "float32")
    with pytest.raises(CheckpointError, match="this program's own adam"):
        optimizer.adopt(optax.adam(0.1).init({"w": np.zeros(1)}))
    weight = native("torch", 1)
    stock = torch.optim.Adam([weight])
    weight.backward()
    stock.step()
    with pytest.raises(CheckpointError, match="state dict of torch's Adam"):
        optiframe.to_torch("adam", [weight]).load_state_dict(stock.state_dict())


def test_a_preset_runs_on_a_replacement_only_if_the_spec_names_it():
    cls = optiframe.register_rule("adamw", replace=True)(type("Mine", (RULES["adamw"],), {}))
    for source in ("gpt2", {"extends": "gpt2"}):
        with pytest.raises(SpecError, match="extends: gpt2, name: adamw"):
            Spec(source)
    assert type(Spec({"extends": "gpt2", "name": "adamw"}).rule) is cls
    cls = register("ranger", replace=True)
    assert type(Spec("ranger").rule) is cls
    assert Spec("ranger").lookahead is None


def test_a_replacement_does_not_change_a_pickled_spec():
    spec = Spec("adam")
    required = type("Mine", (register("mine"),), {"requires": ("cautious",)})
    optiframe.register_rule("sgd", replace=True)(required)
    del vars(spec)["cautious"]
    assert pickle.loads(pickle.dumps(spec)) == Spec("adam")


@pytest.mark.parametrize("key", ["sam", "l1"])
def test_a_programs_own_key_in_a_param_group_cannot_have_a_taken_name(key):
    with pytest.raises(optiframe.SpecError, match="give it another name"):
        optiframe.to_torch("adagrad", [{"params": [native("torch", 1)], key: 9.0}])
