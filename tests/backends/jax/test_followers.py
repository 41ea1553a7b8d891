"""What may follow our transformation in an optax chain."""

import jax
import jax.numpy as jnp
import optax
import pytest

from optiframe import SpecError, to_optax

SGD = {"name": "sgd", "lr": 0.125}
AVERAGED = SGD | {"moving_average": {"decay": 0}}
PARAMS = {"a": jnp.ones(2), "b": jnp.ones(2)}
ONLY_A, ONLY_B = {"a": True, "b": False}, {"a": False, "b": True}


def step(tx, params=PARAMS, wrap=lambda f: f):
    updates, state = wrap(tx.update)(params, tx.init(params), params, value=1.0)
    return optax.apply_updates(params, updates), state


@pytest.mark.parametrize(
    ("spec", "dtype", "slot"),
    [
        (SGD, "bfloat16", "weight_remainder.*weights: nearest"),
        (AVERAGED, "float32", "average"),
        (SGD | {"lookahead": True}, "float32", "slow"),
        ("schedule_free_sgd", "float32", r"\(z\)"),
        ("ftrl", "float32", "the sums of ftrl"),
    ],
)
def test_a_scale_is_refused_where_a_slot_follows_the_updates(spec, dtype, slot):
    tx = optax.chain(to_optax(spec), optax.scale(0.4))
    with pytest.raises(SpecError, match=f"item 1 of the optax chain.*{slot}"):
        step(tx, optax.tree.cast(PARAMS, dtype), jax.jit)


@pytest.mark.parametrize(
    "around",
    [
        lambda x: optax.chain(x, optax.identity(), optax.add_decayed_weights(0.1)),
        lambda x: optax.chain(x, optax.scale_by_schedule(lambda count: 0.5**count)),
        lambda x: optax.chain(x, optax.contrib.reduce_on_plateau()),
        lambda x: optax.chain(optax.chain(optax.clip(1), x), optax.ema(0.5)),
        lambda x: optax.chain(optax.masked(x, ONLY_A), optax.masked(optax.scale(2), ONLY_A)),
        lambda x: optax.chain(optax.flatten(x), optax.scale(2)),
        lambda x: optax.chain(x, to_optax(AVERAGED)),
        lambda x: optax.named_chain(("ours", x), ("then", optax.clip(0.01))),
    ],
)
def test_so_is_any_other_change_in_any_enclosing_chain(around):
    with pytest.raises(SpecError, match="Put optiframe's transformation last"):
        step(around(to_optax(AVERAGED)))


def _log(updates, state, params):
    return updates, optax.tree.norm(updates)


def _log_in_python(updates, state, params):
    return updates, float(updates["a"][0])


@pytest.mark.parametrize(
    "follower",
    [
        optax.identity(),
        optax.scale(1.0),
        optax.zero_nans(),
        optax.keep_params_nonnegative(),
        optax.masked(optax.scale(2), ONLY_B),
        optax.GradientTransformation(lambda _: 0.0, _log),
        optax.GradientTransformation(lambda _: 0.0, _log_in_python),
    ],
)
def test_what_leaves_our_updates_alone_may_follow(follower):
    ours = to_optax(AVERAGED)
    params, state = step(optax.chain(optax.masked(ours, ONLY_A), follower))
    assert params["a"].tolist() == ours.average(state, params)["a"].tolist() == [0.875] * 2


@pytest.mark.parametrize(
    ("spec", "dtype"), [(SGD, "float32"), (SGD | {"precision": {"weights": "nearest"}}, "bfloat16")]
)
def test_anything_may_follow_a_spec_without_such_slots(spec, dtype):
    tx = optax.chain(to_optax(spec), optax.scale(2))
    assert step(tx, optax.tree.cast(PARAMS, dtype))[0]["a"].tolist() == [0.75] * 2
