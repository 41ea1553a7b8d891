"""A transformation that sees only some of a tree, or whose rate closes over a traced number."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from optiframe import SpecError, to_optax

PARAMS = {"encoder": jnp.ones(1), "head": jnp.ones(1)}


def test_a_pattern_may_be_meant_for_another_part_of_a_partition():
    def partition(pattern):
        tx = to_optax({"name": "sgd", "lr": 1, "groups": [{"match": pattern, "lr_scale": 3}]})
        return optax.multi_transform({"a": tx, "b": tx}, {"encoder": "a", "head": "b"})

    tx = partition("encoder")
    assert tx.update(PARAMS, tx.init(PARAMS), PARAMS)[0] == {"encoder": -3, "head": -1}
    with pytest.raises(SpecError, match="'encodr' matches no parameter"):
        partition("encodr").init(PARAMS)


def test_a_rate_function_may_close_over_a_mapped_number():
    def trained(make, peak):
        tx, params = make(lambda count: peak * count / 4), PARAMS
        state = tx.init(params)
        for _ in range(3):
            updates, state = tx.update(PARAMS, state, params)
            params = optax.apply_updates(params, updates)
        return params["head"][0]

    def ours(peak):
        return trained(lambda rate: to_optax({"name": "sgd", "lr": rate}), peak)

    peaks = jnp.array([0.5, 2.0])
    expected = jax.vmap(lambda peak: trained(optax.sgd, peak))(peaks)
    np.testing.assert_array_equal(jax.jit(jax.vmap(ours))(peaks), expected)
    assert jax.grad(ours)(1.0) == -0.75
