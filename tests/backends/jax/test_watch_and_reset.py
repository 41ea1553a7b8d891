"""`tx.watch`, the groups' rates, masks and the name in a skip, inside compiled functions."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import optiframe

PARAMS = {
    "body": {"kernel": jnp.ones((2, 2)), "bias": jnp.zeros(2)},
    "head": {"kernel": jnp.ones((2, 1))},
}
ONES = jax.tree.map(jnp.ones_like, PARAMS)
HALVING = {"schedule": "exponential", "peak": 1, "rate": 0.5}


def test_a_scan_returns_the_rows_of_each_step():
    spec = {"name": "sgd", "lr": HALVING, "groups": [{"match": "head", "lr_scale": 3}]}
    tx = optiframe.to_optax(spec)
    chain = optax.chain(optax.identity(), tx)

    def step(carry, scale):
        params, state = carry
        grads = jax.tree.map(lambda x: x * scale, ONES)
        updates, state = chain.update(grads, state, params)
        seen = tx.watch(grads, updates, state, params), tx.metrics(state)
        return (optax.apply_updates(params, updates), state), seen

    scales = jnp.array([2, 1, jnp.nan, 1])
    _, (rows, metrics) = jax.lax.scan(step, (PARAMS, chain.init(PARAMS)), scales)
    body = rows["body/kernel"]
    expected = [[1, 0.5, 0.25, 0.25], [0] * 4, [1, 2, 2, 3], [4, 2, np.nan, 2], [2, 2, 3, 3]]
    np.testing.assert_allclose(body[1:], [*expected, [4, 1, 0, 0.5]], rtol=1e-6)
    np.testing.assert_allclose(rows["head/kernel"].lr, 3 * body.lr)
    np.testing.assert_allclose(metrics["groups[0].lr"], [3, 1.5, 1.5, 0.75], rtol=1e-6)
    assert rows.scalars()["update_norm/body/kernel/1"] == 1 and "head/kernel" in str(rows)


@pytest.mark.parametrize("as_tree", [False, True])
def test_a_traced_mask_restarts_a_layers_units_and_leaves_the_target(as_tree):
    tx = optiframe.to_optax({"name": "adam", "moving_average": {"decay": 0.5}})
    _, state = tx.update(ONES, tx.init(PARAMS), PARAMS)

    @jax.jit
    def redo(state, dormant):
        tree = {"body": {"kernel": dormant[None], "bias": dormant}, "head": None}
        mask = tree if as_tree else dormant
        return tx.reset(state, ONES, "body", mask=mask, parts=["slots", "count"])

    new = redo(state, jnp.array([True, False]))
    moments = {name: np.asarray(new.slots[name]["exp_avg"]) > 0 for name in new.slots}
    assert moments["body/kernel"].tolist() == [[False, True]] * 2
    assert moments["body/bias"].tolist() == [False, True] and moments["head/kernel"].all()
    jax.tree.map(np.testing.assert_array_equal, *(tx.average(x, PARAMS) for x in (new, state)))
    for after, counts in ((new, [0, 0, 1]), (redo(state, jnp.zeros(2, bool)), [1, 1, 1])):
        assert [row.count for row in tx.watch(ONES, ONES, after, PARAMS)] == counts


def test_a_compiled_step_names_the_tensor_of_an_earlier_call_in_its_window():
    tx = optiframe.to_optax({"name": "sgd", "on_nonfinite": "raise", "accumulate": 2})
    update, bad = jax.jit(tx.update), ONES | {"head": {"kernel": jnp.full((2, 1), jnp.inf)}}
    _, state = update(bad, tx.init(PARAMS), PARAMS)
    with pytest.raises(Exception, match="not finite is head/kernel"):
        jax.block_until_ready(update(ONES, state, PARAMS))


def test_unwrap_finds_the_transformation_and_watch_points_to_its_method():
    tx, model = optiframe.to_optax("adam"), nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    hosts = (
        TrainState.create(apply_fn=None, params=PARAMS, tx=tx),
        nnx.Optimizer(model, tx, wrt=nnx.Param),
    )
    assert all(optiframe.unwrap(host) is tx for host in (tx, *hosts))
    with pytest.raises(TypeError, match=r"call tx\.watch"):
        optiframe.watch(tx)


def test_an_injected_rate_is_watched_and_leaves_a_groups_own_alone():
    def make(lr):
        return optiframe.to_optax(
            {"name": "sgd", "lr": lr, "groups": [{"match": "head", "lr": 0.5}]}
        )

    injected, tx = optax.inject_hyperparams(make)(lr=0.02), make(0.1)
    updates, state = injected.update(ONES, injected.init(PARAMS), PARAMS)
    assert [row.lr for row in tx.watch(ONES, updates, state, PARAMS)] == pytest.approx(
        [0.02, 0.02, 0.5]
    )
    assert tx.metrics(state)["groups[0].lr"] == 0.5
    new = tx.reset(state, PARAMS, "body", mask=[True, False])
    assert [row.count for row in tx.watch(ONES, updates, new, PARAMS)] == [0, 0, 1]
