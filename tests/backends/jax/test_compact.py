"""`precision.state` under XLA: its memory, its meta-gradients and its shards."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optiframe
from support import devices
from support.scanning import stepper


def adam(state, **more):
    return optiframe.to_optax({"name": "adam", "precision": {"state": state}, **more})


@pytest.mark.parametrize("state", ["bfloat16", "8bit"])
def test_temporary_memory_is_that_of_a_few_tensors(state):
    tx, params = adam(state), [jax.ShapeDtypeStruct((128, 512), jnp.float32)] * 12
    step = jax.jit(stepper(tx), donate_argnums=0)
    program = step.lower((params, jax.eval_shape(tx.init, params)), params).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * 128 * 512 * 4


@pytest.mark.filterwarnings("ignore:skipped an update")
@pytest.mark.parametrize("state", ["bfloat16", "8bit"])
def test_parameters_that_take_turns_get_the_references_numbers(state, float64):
    spec = {"name": "adam", "precision": {"state": state}, "lookahead": {"period": 2}}
    rng = np.random.default_rng(0)
    first, *grads = ([rng.normal(size=(64, 256)) for _ in "ab"] for _ in range(4))
    grads[1][0][0, 0] = np.nan  # The flag that orders the updates reads this element.
    tx, reference = optiframe.to_optax(spec), optiframe.Optimizer(spec, first)
    carry, step = (first, tx.init(first)), jax.jit(stepper(tx))
    for each in grads:
        carry, _ = step(carry, each)
        with np.errstate(invalid="ignore"):
            reference.step(each)
    np.testing.assert_allclose(carry[0], reference.params, rtol=0, atol=1e-10)


def meta_gradient(state):
    """The slope of the last weights in the first gradient. It passes through the slots."""
    tx, start = adam(state, lr=0.1), jnp.zeros((64, 256))
    grads = 1 + jnp.asarray(np.random.default_rng(0).random((3, 64, 256), np.float32))

    def moved(first):
        (_, state), _ = stepper(tx)((start, tx.init(start)), first)
        return jax.lax.scan(stepper(tx), (start, state), grads[1:])[0][0].sum()

    return jax.jit(jax.grad(moved))(grads[0])


def test_rounding_to_bfloat16_has_a_slope_of_one():
    exact = meta_gradient("float32")
    assert jnp.linalg.norm(meta_gradient("bfloat16") - exact) < 0.1 * jnp.linalg.norm(exact)


def test_a_gradient_through_8_bits_is_refused():
    with pytest.raises(optiframe.SpecError, match=r"precision\.state.*8bit"):
        meta_gradient("8bit")


def test_a_gradient_that_ends_before_8_bits_is_allowed():
    tx, ones = adam("8bit", lr=0.25), jnp.ones((64, 256))

    def scaled(factor):
        return factor * tx.update(ones, tx.init(ones))[0].mean()

    assert jax.jit(jax.grad(scaled))(1.0) == pytest.approx(-0.25)


@pytest.mark.long
def test_compact_state_on_four_devices(tmp_path):
    devices.launch("jax_compact", tmp_path, JAX_PLATFORMS="cpu")
