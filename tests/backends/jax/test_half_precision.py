"""16-bit weights under the optax transformation, whose caller applies the updates."""

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx, serialization

from optiframe import OptiframeWarning, to_optax
from support.problem import FULL_CHAIN

SMALL_STEPS = {"name": "sgd", "lr": 2**-10}
START, ONE = {"w": jnp.full(1, 1.5, jnp.bfloat16)}, {"w": jnp.ones(1, jnp.bfloat16)}
MOVED = 1.5 - 2**-7
"""After five steps."""


def trained(tx, params, grads, state=None):
    @jax.jit
    def step(params, state, grad):
        updates, state = tx.update(grad, state, params)
        return optax.apply_updates(params, updates), state

    state = tx.init(params) if state is None else state
    for grad in grads:
        params, state = step(params, state, grad)
    return params, state


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_updates_of_float32_gradients_give_the_float32_run_rounded(dtype):
    tx, rng = to_optax({"name": "adamw", **FULL_CHAIN}), np.random.default_rng(0)
    start, *grads = ({"w": jnp.asarray(rng.normal(size=(9, 9)), dtype)} for _ in range(61))
    start["w"] /= 16  # Many cross 0, where a step is larger than the weight.
    grads = optax.tree.cast(grads, jnp.float32)
    narrow, wide = (trained(tx, optax.tree.cast(start, x), grads) for x in (dtype, jnp.float32))
    np.testing.assert_array_equal(narrow[0]["w"], wide[0]["w"].astype(dtype))
    averages = [tx.average(state, params)["w"] for params, state in (narrow, wide)]
    np.testing.assert_allclose(*averages, rtol=1e-6, atol=1e-7)


def test_inside_optax_wrappers():
    ours = to_optax(SMALL_STEPS)
    guarded = optax.apply_if_finite(ours, 3)
    assert trained(guarded, START, [ONE] * 4 + [{"w": ONE["w"] * jnp.inf}])[0]["w"] == 1.5
    assert trained(guarded, START, [ONE] * 5)[0]["w"] == MOVED
    assert trained(optax.MultiSteps(ours, 2), START, [ONE] * 10)[0]["w"] == MOVED
    parts = optax.partition({"ours": ours, "other": optax.sgd(1.0)}, {"w": "ours", "v": "other"})
    other = {"v": jnp.ones(1)}
    assert trained(parts, START | other, [ONE | other] * 5)[0] == {"w": MOVED, "v": -4}


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("weights", ["nearest", "compensated"])
def test_updates_have_the_gradients_dtype_whoever_calls(weights, dtype):
    tx = to_optax(SMALL_STEPS | {"precision": {"weights": weights}})
    grads = optax.tree.cast(ONE, dtype)

    def in_a_condition(state):
        updates = jax.jit(tx.update)(grads, state, START)[0]
        return jax.lax.cond(True, lambda: updates, lambda: optax.tree.zeros_like(grads))

    assert in_a_condition(tx.init(START))["w"].dtype == dtype
    wide = optax.tree.cast(START, jnp.float32)
    assert tx.update(grads, tx.init(wide), wide)[0]["w"].dtype == dtype


def test_equinox_keeps_its_weights_narrow():
    model = equinox.nn.Linear(1, 1, dtype=jnp.bfloat16, key=jax.random.key(0))
    tx = to_optax(SMALL_STEPS)
    updates = tx.update(model, tx.init(model), model)[0]
    assert equinox.apply_updates(model, updates).weight.dtype == jnp.bfloat16


def test_resync_drops_the_remainder_and_reset_keeps_it():
    tx = to_optax(SMALL_STEPS)
    params, state = trained(tx, START, [ONE] * 4)
    assert trained(tx, params, [ONE], jax.jit(tx.resync)(state, params))[0]["w"] == 1.5
    assert trained(tx, params, [ONE], jax.jit(tx.reset)(state, params))[0]["w"] == MOVED


def test_a_remainder_that_cannot_be_kept_is_said():
    tx = to_optax(SMALL_STEPS)
    with pytest.raises(ValueError, match=r"update\(grads, state, params\)"):
        tx.update(ONE, tx.init(START))
    made_for_float32 = tx.init(optax.tree.cast(START, jnp.float32))
    with pytest.warns(OptiframeWarning, match="tx.migrate"):
        tx.update(ONE, made_for_float32, START)
    state = tx.migrate(made_for_float32, tx.init(START))
    assert trained(tx, START, [ONE] * 5, state)[0]["w"] == MOVED


@pytest.mark.filterwarnings("ignore:what rounding drops")
@pytest.mark.parametrize("weights", ["compensated", "nearest"])
def test_float32_master_weights_take_every_step(weights):
    tx = to_optax(SMALL_STEPS | {"precision": {"weights": weights}})
    masters = optax.tree.cast(START, jnp.float32)
    state = tx.init(masters)
    for _ in range(3):
        updates, state = tx.update(ONE, state, optax.tree.cast(masters, jnp.bfloat16))
        masters = optax.apply_updates(masters, updates)
    assert masters["w"] == 1.5 - 3 * 2**-10


def test_flax_shards_and_saves_the_remainder_with_its_parameter():
    tx = to_optax(SMALL_STEPS)
    params, grad = ({"w": linen.Partitioned(x["w"], ("model",))} for x in (START, ONE))
    state = trained(tx, params, [grad] * 4)[1]
    specs = linen.get_partition_spec(state).slots.by_param
    assert specs["w"]["weight_remainder"] == jax.sharding.PartitionSpec("model")
    loaded = serialization.from_bytes(tx.init(params), serialization.to_bytes(state))
    for restored in (loaded, tx.migrate(state, tx.init(params))):
        assert trained(tx, params, [grad], restored)[0]["w"].value == MOVED


def test_an_nnx_optimizer_keeps_the_remainder():
    class Model(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(START["w"], note="kept")

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: model.w[...].sum())(model))

    model = Model()
    optimizer = nnx.Optimizer(model, to_optax(SMALL_STEPS), wrt=nnx.Param)
    for _ in range(5):
        step(model, optimizer)
    assert model.w[...] == MOVED
    assert (
        optimizer.opt_state.slots.by_param["w"]["weight_remainder"].get_metadata()["note"] == "kept"
    )


def test_meta_gradients_pass_through_the_rounding():
    tx = to_optax("sgd")

    def weight(lr, dtype):
        params = optax.tree.cast(START, dtype)
        state = tx.with_lr(tx.init(params), lr)
        return trained(tx, params, [ONE] * 2, state)[0]["w"].astype(jnp.float32).sum()

    assert jax.grad(weight)(0.01, jnp.bfloat16) == jax.grad(weight)(0.01, jnp.float16) == -2
