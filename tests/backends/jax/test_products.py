"""The precision that the rules' matrix products ask for, which a GPU or TPU would else lower."""

import jax
import jax.numpy as jnp
import pytest

import optiframe
from optiframe.rules import RULES


class Cubed(optiframe.Rule, frozen=True):
    canonical = True

    def update(self, xp, p, g, s, k):
        return -k["lr"] * (g @ xp.transpose(g) @ g), {}


def products(spec):
    tx, params = optiframe.to_optax(spec), {"kernel": jnp.ones((4, 6))}
    text = jax.jit(tx.update).lower(params, tx.init(params), params).as_text()
    found = [line for line in text.splitlines() if "dot_general" in line]
    assert found
    return found


@pytest.mark.parametrize("spec", [{"name": "muon", "ns_precision": "full"}, "soap"])
def test_a_rule_asks_for_all_digits(spec):
    with jax.default_matmul_precision("bfloat16"):
        assert all("[HIGHEST, HIGHEST]" in line for line in products(spec))


def test_so_does_a_users_rule(monkeypatch):
    monkeypatch.setitem(RULES, "cubed", None)
    del RULES["cubed"]  # So that the name is free again afterwards.
    optiframe.register_rule("cubed")(Cubed)
    assert all("[HIGHEST, HIGHEST]" in line for line in products("cubed"))


def test_an_iteration_in_bfloat16_keeps_the_fast_product():
    lines = products({"name": "muon", "ns_precision": "bfloat16"})
    assert all("bf16" in line and "HIGHEST" not in line for line in lines)
