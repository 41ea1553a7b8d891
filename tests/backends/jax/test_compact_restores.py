"""Compact state in optax's tools, and in flax's and orbax's files."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

from optiframe import CheckpointError, to_optax

PARAMS = {
    "w": jax.random.normal(jax.random.key(0), (16, 512), jnp.float32),
    "b": jnp.ones(3, jnp.float32),
}


def adamw(state):
    return to_optax({"name": "adamw", "precision": {"state": state}})


def stepped(tx):
    return jax.jit(tx.update)(PARAMS, tx.init(PARAMS), PARAMS)[1]


@pytest.mark.parametrize("state", ["bfloat16", "8bit"])
def test_flax_and_orbax_restore_it_bit_for_bit(state, tmp_path):
    saved = stepped(tx := adamw(state))
    with ocp.StandardCheckpointer() as files:
        files.save(tmp_path / "run", saved)
        files.wait_until_finished()
        restored = [files.restore(tmp_path / "run", tx.init(PARAMS))]
        restored.append(tx.migrate(files.restore(tmp_path / "run"), tx.init(PARAMS)))
    restored.append(serialization.from_bytes(tx.init(PARAMS), serialization.to_bytes(saved)))
    for found in restored:
        jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), found, saved)


@pytest.mark.parametrize(("old", "new"), [("float32", "bfloat16"), ("bfloat16", "float32")])
def test_a_restore_takes_the_precision_of_the_spec(old, new):
    saved = stepped(adamw(old))
    found = serialization.from_bytes(adamw(new).init(PARAMS), serialization.to_bytes(saved))
    expected = saved.slots["w"]["exp_avg"].astype(new)
    np.testing.assert_array_equal(found.slots["w"]["exp_avg"], expected, strict=True)


@pytest.mark.parametrize(("old", "new"), [("float32", "8bit"), ("8bit", "bfloat16")])
def test_codes_are_never_taken_for_numbers(old, new):
    saved = serialization.to_bytes(stepped(adamw(old)))
    with pytest.raises(CheckpointError, match=r"another precision\.state"):
        serialization.from_bytes(adamw(new).init(PARAMS), saved)


def test_optaxs_tools_take_the_codes_as_a_tree_of_the_parameters():
    state = stepped(tx := adamw("8bit"))
    cleared = optax.tree.map_params(tx, jnp.zeros_like, state)
    assert state.slots["w"]["exp_avg_codes"].any() and not cleared.slots["w"]["exp_avg_codes"].any()
    summing = optax.MultiSteps(tx, 2)
    held = summing.init(PARAMS)
    for _ in range(2):
        _, held = jax.jit(summing.update)(PARAMS, held, PARAMS)
    found = held.inner_opt_state.slots["w"]["exp_avg_codes"]
    np.testing.assert_array_equal(found, state.slots["w"]["exp_avg_codes"], strict=True)
