"""Settings that JAX traces, against optax's own optimizers."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optiframe
import support
from optiframe import OptiframeWarning, SpecError, to_optax
from support import make, run
from support.problem import draw, relative_error
from support.settings import RULE_SPECS, spec_with

pytestmark = pytest.mark.usefixtures("float64")
START, GRADS = draw(6, {"w": (4, 3), "b": (3,)})
POINT = {"lr": 0.05, "b1": 0.8, "b2": 0.95, "eps": 0.01, "decay": 0.1, "limit": 2.0}


def stock(lr, b1, b2, eps, decay, limit):
    adamw = optax.adamw(lr, b1, b2, eps, weight_decay=decay)
    return optax.chain(optax.clip_by_global_norm(limit), adamw)


def settings(lr, b1, b2, eps, decay, limit):
    return {"lr": lr, "betas": (b1, b2), "eps": eps, "weight_decay": decay, "clip_norm": limit}


def in_the_spec(**values):
    return to_optax({"name": "adamw", **settings(**values)})


def in_the_dialect(lr, b1, b2, eps, decay, limit):
    keywords = {"learning_rate": lr, "b1": b1, "b2": b2, "eps": eps, "weight_decay": decay}
    return to_optax({"dialect": "optax", "name": "adamw", "clip_norm": limit, **keywords})


def in_the_state(**values):
    tx = to_optax({"name": "adamw", "clip_norm": 9})
    return optax.GradientTransformation(
        lambda params: tx.with_hyperparams(tx.init(params), settings(**values)), tx.update
    )


def trained(tx, params=START):
    def step(carry, grads):
        params, state = carry
        grads = jax.tree.map(lambda g, p: g + jnp.sin(p), grads, params)
        updates, state = tx.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), None

    grads = jax.tree.map(lambda *steps: jnp.stack(steps), *GRADS)
    return jax.lax.scan(step, (params, tx.init(params)), grads)[0][0]


def outer_loss(build):
    return lambda values: sum(jnp.sum(jnp.cos(x)) for x in trained(build(**values)).values())


@pytest.mark.parametrize(
    "build", [in_the_spec, in_the_state, pytest.param(in_the_dialect, marks=pytest.mark.long)]
)
def test_a_sweep_and_its_meta_gradients_are_optaxs(build):
    sweep = {key: value * jnp.array([1, 0.5, 1.03]) for key, value in POINT.items()}
    sweep["decay"] = jnp.array([0.1, 0, 0.3])
    (loss, slopes), (stock_loss, stock_slopes) = (
        jax.jit(jax.vmap(jax.value_and_grad(outer_loss(each))))(sweep) for each in (build, stock)
    )
    np.testing.assert_allclose(loss, stock_loss, rtol=1e-10)
    for key in POINT:
        assert np.all(np.abs(stock_slopes[key]) > 1e-6)
        np.testing.assert_allclose(slopes[key], stock_slopes[key], rtol=1e-8)


@pytest.mark.long
@pytest.mark.parametrize("name", RULE_SPECS)
def test_every_setting_of_every_rule_has_the_gradient_that_differences_give(name):
    spec = RULE_SPECS[name]
    point = dict(make("numpy", spec, START).hyperparams)
    direction = jax.tree.map(lambda x: 0.01 * x, point)

    def ours(values):
        tx = to_optax(spec_with(spec, values))
        state, params = tx.init(START), START
        for grads in GRADS[:2]:
            updates, state = tx.update(grads, state, params)
            params = optax.apply_updates(params, updates)
        return sum(map(jnp.sum, params.values()))

    def reference(shift):
        values = jax.tree.map(lambda x, d: x + shift * d, point, direction)
        weights = run(make("numpy", spec_with(spec, values), START), GRADS[:2])
        return sum(map(np.sum, weights.values()))

    value, slopes = jax.jit(jax.value_and_grad(ours))(point)
    assert value == pytest.approx(reference(0), rel=1e-10)
    slope = sum(jax.tree.leaves(jax.tree.map(jnp.multiply, slopes, direction)))
    assert slope == pytest.approx((reference(1e-4) - reference(-1e-4)) / 2e-4, rel=1e-5)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_inject_hyperparams(wrap):
    def sgd(lr, momentum):
        return to_optax({"name": "sgd", "lr": lr, "momentum": momentum})

    tx = optax.inject_hyperparams(sgd)(lambda n: 0.1 ** (n + 1), 0.0)
    state, update, seen = tx.init(jnp.zeros(())), wrap(tx.update), []
    for momentum in (0.0, 0.0, 0.0, 1.0):
        state.hyperparams["momentum"] = jnp.array(momentum)
        change, state = update(jnp.ones(()), state, jnp.zeros(()))
        seen.append(change)
    assert seen == pytest.approx([-0.1, -0.01, -0.001, -0.0002])


def test_the_peak_of_a_schedule_is_swept():
    def final(peak):
        lr = {"schedule": "linear", "peak": peak, "steps": 4, "warmup_steps": 2}
        tx = to_optax({"name": "sgd", "lr": lr})
        state, total = tx.init(0.0), 0.0
        for _ in range(4):
            change, state = tx.update(1.0, state)
            total += change
        return total

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(final)))(jnp.array([1.0, 3.0]))
    assert (values.tolist(), slopes.tolist()) == ([-2, -6], [-2, -2])


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"name": "sgd", "lr": 0.1, "clip_norm": 1}, -0.1),
        ({"name": "sgd", "lr": 0.1, "clip_norm": {"value": 1, "per_tensor": True}}, -0.1),
        ({"name": "adam", "lr": 0.1, "eps": 0.5}, -0.2),
    ],
)
def test_the_derivative_at_a_zero_gradient_is_finite(spec, expected):
    tx, zero = to_optax(spec), jnp.zeros(())
    slope = jax.jit(jax.grad(lambda g: tx.update(g, tx.init(zero), zero)[0]))(zero)
    assert slope == pytest.approx(expected)


@pytest.mark.long
@pytest.mark.parametrize("name", ["soap", "muon", "lamb", "adafactor", "ftrl", "adadelta"])
def test_rules_with_norms_and_powers_have_a_finite_derivative_there_too(name):
    tx, weight = to_optax(name), jnp.asarray(START["w"])

    def second_update(first):
        return tx.update(weight, tx.update(first, tx.init(weight), weight)[1], weight)[0].sum()

    assert np.isfinite(jax.jit(jax.grad(second_update))(0 * weight)).all()


def test_written_settings_are_read_back_and_trace_nothing_again():
    tx, traces = to_optax({"name": "adamw", "clip_norm": 1}), []

    @jax.jit
    def update(state):
        traces.append(1)
        return tx.update(GRADS[0], state, START)

    _, state = update(tx.init(START))
    state = tx.with_hyperparams(state, betas=(0.5, 0.0), clip_norm=0.25)
    _, state = update(tx.with_lr(state, 0.5))
    assert len(traces) == 1
    read = tx.hyperparams(state)
    assert (read["lr"], read["betas"], read["clip_norm"], read["eps"]) == (
        0.5,
        (0.5, 0),
        0.25,
        1e-8,
    )
    with pytest.raises(SpecError, match=r"betas\[0\]"):
        tx.with_hyperparams(state, betas=(1.5, 0.5))
    read = tx.hyperparams(tx.with_hyperparams(state, lr=None, betas=None))
    assert (read["lr"], read["betas"], read["clip_norm"]) == (1e-3, (0.9, 0.999), 0.25)


def test_a_stack_of_states_takes_a_traced_value_for_each():
    tx = to_optax("adam")
    write = jax.jit(lambda states, eps: tx.with_hyperparams(states, eps=eps))
    states = write(jax.vmap(tx.init)(jnp.zeros(2)), jnp.array([1.0, 2.0]))
    assert tx.hyperparams(states)["eps"].tolist() == [1, 2]


def test_written_settings_keep_their_meaning_under_another_spec():
    old = to_optax({"name": "sgd", "lr": 1, "clip_norm": 9, "clip_value": 1})
    new = to_optax({"name": "sgdw", "lr": 1, "clip_value": 1, "weight_decay": 0.25})
    state = old.with_hyperparams(old.init(4.0), clip_norm=5, clip_value=0.5)
    assert new.update(2.0, state, 4.0)[0] == -1.5
    assert new.update(2.0, new.with_hyperparams(state, weight_decay=0.5), 4.0)[0] == -2.5


def test_a_beta_near_one_keeps_its_precision_in_float32():
    start, grads = draw(30)
    with support.precision(32):
        optimizer = make("jax", {"name": "adam", "lr": 1}, start, "float32")
        optimizer.hyperparams["betas"] = (0.9, 0.999999)
        assert optimizer.hyperparams["betas"] == (0.9, 0.999999)
        result = run(optimizer, grads)
    expected = run(make("numpy", {"name": "adam", "lr": 1, "betas": (0.9, 0.999999)}, start), grads)
    assert relative_error(result, expected, start) < 2e-6


def test_each_part_of_a_partition_is_found():
    lr = {"schedule": "linear", "peak": 1, "steps": 4, "unit": "timesteps"}
    actor = to_optax({"name": "sgd", "lr": lr, "momentum": 1})
    critic = to_optax({"name": "sgd", "lr": lr | {"peak": 8}, "moving_average": {"decay": 0.5}})
    tx = optax.partition({"a": actor, "c": critic}, {"actor": "a", "critic": "c"})
    params, ones = ({"actor": jnp.array(x), "critic": jnp.array(x)} for x in (0.0, 1.0))
    updates, state = tx.update(ones, actor.advance(tx.init(params), timesteps=2), params)
    assert updates == {"actor": -0.5, "critic": -4}
    assert (actor.metrics(state)["lr"], critic.metrics(state)["lr"]) == (0.5, 4)
    assert critic.average_view(state, updates) == {"actor": -0.5, "critic": -2}
    state = actor.reset(critic.with_hyperparams(state, lr=2), updates, "actor")
    assert tx.update(ones, state, updates)[0] == {"actor": -0.5, "critic": -1}


def test_a_reset_and_a_target_network_inside_jit():
    tx = to_optax({"name": "sgd", "lr": 1, "momentum": 1, "moving_average": {"decay": 0.5}})

    @jax.jit
    def step(params, state, resets):
        state = jax.lax.cond(resets, lambda: tx.reset(state, params, "a"), lambda: state)
        grads = jax.grad(lambda p: sum(p.values()) - sum(tx.average_view(state, p).values()))(
            params
        )
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = {"a": jnp.zeros(()), "b": jnp.zeros(())}
    params, state = step(*step(params, tx.init(params), False), True)
    assert params == {"a": -2, "b": -3}
    assert tx.average_view(state, params) == {"a": -1.5, "b": -1.75}
    assert tx.average_view(state, params)["a"] is state.slots.trees["average"]["a"]


def test_a_unit_that_is_never_advanced_warns_from_inside_a_compiled_loop():
    def train(advance):
        tx = to_optax("ppo")

        def step(state, _):
            return tx.update(1.0, advance(tx, state), 0.0)[1], None

        jax.vmap(lambda x: jax.lax.scan(step, tx.init(x), length=300))(jnp.zeros(2))
        jax.effects_barrier()

    with pytest.warns(OptiframeWarning, match="counts timesteps"):
        train(lambda tx, state: state)
    with warnings.catch_warnings(record=True) as caught:
        train(lambda tx, state: tx.advance(state, timesteps=8))
    assert not caught


def test_traced_settings_are_refused_where_they_would_be_kept():
    with pytest.raises(SpecError, match="only to_optax"):
        jax.jit(lambda lr: optiframe.Optimizer({"name": "sgd", "lr": lr}, START))(0.1)
    with pytest.raises(SpecError, match="period"):
        jax.jit(lambda n: to_optax({"name": "sgd", "lookahead": {"period": n}}))(3)


@pytest.mark.parametrize("mode", ["decoupled", "l2"])
def test_a_decay_that_is_written_later_is_not_lost_for_want_of_the_parameters(mode):
    tx = to_optax({"name": "sgd", "lr": 0.5, "weight_decay": {"value": 0.0, "mode": mode}})
    update, grads = jax.jit(tx.update), {"w": jnp.ones(1)}
    state = tx.init(grads)
    assert update(grads, state)[0]["w"] == -0.5
    state = tx.with_hyperparams(state, weight_decay=0.1)
    with pytest.raises(ValueError, match="reads the parameters"):
        tx.update(grads, state)
    with pytest.raises(Exception, match="reads the parameters"):
        jax.block_until_ready(update(grads, state))


def test_our_functions_find_their_state_under_inject_hyperparams():
    def adam(lr, beta):
        return optiframe.to_optax({"name": "adam", "lr": lr, "betas": [beta, 0.99]})

    injected = optax.inject_hyperparams(adam)(optax.linear_schedule(0.1, 0.0, 100), 0.9)
    _, state = jax.jit(injected.update)(jnp.ones(2), injected.init(jnp.ones(2)))
    assert adam(**state.hyperparams).metrics(state)["step"] == 1
