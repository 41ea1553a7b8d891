"""The optax transformation on two host devices: its samples, its alarms, and one model on each."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

from optiframe import OptiframeWarning, to_optax
from support.scanning import stepper

LOOKAHEAD = {"name": "sgd", "lr": 1, "lookahead": {"period": 2, "step_size": 0.5}, "max_skips": 2}


def trainer(spec):
    tx = to_optax(spec)
    return lambda params, grads: jax.lax.scan(stepper(tx), (params, tx.init(params)), grads)[0][0]


def sharded_weights_are_sampled_in_place(kind):
    mesh, tx = jax.make_mesh((2,), ("d",), (kind,)), to_optax(LOOKAHEAD)
    ones = jax.device_put(jnp.ones((6, 10)), NamedSharding(mesh, P(None, "d")))
    step = jax.jit(stepper(tx))
    (_, state), _ = step((ones, tx.init(ones)), ones)
    assert not re.search(
        "all-gather|all-to-all", step.lower((ones, state), ones).compile().as_text()
    )
    np.testing.assert_array_equal(step((10 * ones, state), ones)[0][0], 9.5)
    (_, state), _ = step((ones, state), ones * jnp.nan)
    with pytest.raises(Exception, match="max_skips"):
        jax.block_until_ready(step((ones, state), ones * jnp.nan))


def sharded_members_train_on_explicit_axes():
    frozen = LOOKAHEAD | {"groups": [{"match": "b", "frozen": True}]}
    with jax.set_mesh(jax.make_mesh((2,), ("d",), (AxisType.Explicit,))):
        grads = dict.fromkeys("ab", jax.device_put(jnp.ones((3, 2, 4)), P(None, None, "d")))
        params = dict.fromkeys("ab", jax.device_put(jnp.zeros((3, 4)), P(None, "d")))
        found = jax.jit(jax.vmap(trainer(frozen)))(params, grads)
    np.testing.assert_array_equal([found["a"] + 1, found["b"]], 0)


def each_device_trains_its_own_model(spec):
    mesh, rng = jax.make_mesh((2,), ("d",), (AxisType.Auto,)), np.random.default_rng(0)
    params, grads = (
        {"kernel": rng.normal(size=(2, 3, 4))},
        {"kernel": rng.normal(size=(2, 4, 3, 4))},
    )
    train = jax.vmap(trainer(spec))

    def of_one(*shards):
        result = trainer(spec)(*jax.tree.map(lambda x: x[0], shards))
        return jax.tree.map(lambda x: x[None], result)

    mapped = jax.jit(jax.shard_map(of_one, mesh=mesh, in_specs=P("d"), out_specs=P("d")))
    expected = jax.jit(train)(params, grads)["kernel"]
    np.testing.assert_allclose(mapped(params, grads)["kernel"], expected, atol=1e-9)


def a_bad_device_does_not_stop_the_other():
    grads = jnp.array([[1.0] * 4, [jnp.nan] * 4])
    with pytest.warns(OptiframeWarning, match="max_skips"):
        assert jax.pmap(trainer(LOOKAHEAD))(jnp.zeros(2), grads).tolist() == [-2, 0]


def replicas_raise_together(axes):
    mesh, train = jax.make_mesh((2, 1), ("d", "m"), (AxisType.Auto,) * 2), trainer(LOOKAHEAD)

    def replica(grads):
        return train(jnp.zeros(()), jax.lax.pmean(grads[0], "d"))

    mapped = jax.jit(
        jax.shard_map(replica, mesh=mesh, in_specs=P("d"), out_specs=P(), axis_names=axes)
    )
    assert mapped(jnp.ones((2, 4))) == -2
    with pytest.raises(Exception, match="max_skips"):
        mapped(jnp.array([[1.0] * 4, [jnp.nan] * 4])).block_until_ready()


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_enable_x64", True)
    for kind in (AxisType.Auto, AxisType.Explicit):
        sharded_weights_are_sampled_in_place(kind)
    for spec in ("adam", "soap", LOOKAHEAD, LOOKAHEAD | {"on_nonfinite": "ignore"}):
        each_device_trains_its_own_model(spec)
    a_bad_device_does_not_stop_the_other()
    sharded_members_train_on_explicit_axes()
    for axes in ({"d", "m"}, {"d"}):
        replicas_raise_together(axes)
