"""Compiled code raises or warns when a run does not train."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import optax
import pytest

from optiframe import CheckpointError, NonFiniteError, OptiframeWarning, Spec, SpecError, to_optax
from optiframe.plan.plan import Plan
from optiframe_jax.step.alarms import report_skip

pytestmark = pytest.mark.filterwarnings("error::optiframe.errors.OptiframeWarning")
SGD, NAN = {"name": "sgd", "lr": 1, "max_skips": 3}, jnp.nan
WARM_UP = {"schedule": "constant", "peak": 1, "warmup_steps": 2, "unit": "epochs"}


def trainer(tx):
    """It returns only the weight, so JAX drops whatever that does not need."""

    def step(carry, grad):
        updates, state = tx.update(grad, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return lambda grads: jax.lax.scan(step, (jnp.zeros(()), tx.init(jnp.zeros(()))), grads)[0][0]


@contextlib.contextmanager
def persistent_cache(folder):
    before = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", str(folder))
    try:
        yield
    finally:
        jax.config.update("jax_compilation_cache_dir", before)


def test_a_compiled_loop_raises_after_so_many_skips_in_a_row():
    train = jax.jit(trainer(to_optax(SGD)))
    assert train(jnp.array([NAN, NAN, 1, NAN, NAN, 1])) == -2
    with pytest.raises(Exception, match="skipped the last 3 updates"):
        train(jnp.array([1, 1, NAN, NAN, NAN, 1])).block_until_ready()


def test_an_eager_update_raises_our_own_error():
    tx = to_optax(SGD)
    with pytest.warns(OptiframeWarning, match="skipped an update"):
        state = tx.update(NAN, tx.update(NAN, tx.init(0.0), 0.0)[1], 0.0)[1]
    with pytest.raises(NonFiniteError, match="max_skips: 3"):
        tx.update(NAN, state, 0.0)


def test_one_bad_member_warns_once_and_the_others_train():
    train = jax.jit(jax.vmap(trainer(to_optax(SGD))))
    with pytest.warns(OptiframeWarning, match=r"the members \[1\]") as caught:
        assert train(jnp.array([[1] * 7, [NAN] * 7])).tolist() == [-7, 0]
    assert len(caught) == 1
    with pytest.raises(Exception, match="the run skipped"):
        train(jnp.full((2, 7), NAN)).block_until_ready()


def test_a_rate_that_waits_at_0_is_heard_of_within_the_first_steps():
    tx = to_optax(SGD | {"lr": WARM_UP})
    with pytest.warns(OptiframeWarning, match="counts epochs.*still 0") as caught:
        assert jax.jit(trainer(tx))(jnp.ones(7)) == 0
    assert len(caught) == 1


def test_a_skip_raises_if_asked_also_where_no_result_depends_on_it():
    plan = Plan(Spec({"name": "sgd", "on_nonfinite": "raise"}), [])
    step = jax.jit(lambda skipped: report_skip(plan, skipped, []) or skipped + 1)
    assert step(0) == 1
    with pytest.raises(Exception, match="not finite"):
        step(1).block_until_ready()
    with contextlib.suppress(Exception):  # JAX would raise it again when Python exits.
        jax.effects_barrier()


def test_the_step_has_no_effect_that_would_slow_its_dispatch():
    for spec in (SGD, SGD | {"on_nonfinite": "raise", "lr": WARM_UP}):
        assert not jax.make_jaxpr(trainer(to_optax(spec)))(jnp.ones(2)).effects


def test_an_exported_step_runs_and_its_metrics_warn():
    tx = to_optax(SGD)
    leaves, structure = jax.tree.flatten(tx.init(0.0))
    step = jax.jit(lambda *x: jax.tree.leaves(tx.update(NAN, structure.unflatten(x), 0.0)[1]))
    exported = jax.export.export(step)(*leaves)
    for _ in range(3):
        leaves = exported.call(*leaves)
    with pytest.warns(OptiframeWarning, match="skipped the last 3 updates"):
        assert tx.metrics(structure.unflatten(leaves))["skipped"] == 3


def test_a_step_stays_fit_for_the_persistent_cache_unless_it_has_more_to_say(tmp_path):
    def calls_the_host(spec, advance):
        tx = to_optax(spec)
        step = jax.jit(lambda state: advance(tx, tx.update(1.0, state, 0.0)[1]))
        with persistent_cache(tmp_path):
            return "callback" in step.lower(state).as_text()

    state = to_optax(waiting := SGD | {"lr": WARM_UP}).init(0.0)
    assert calls_the_host(waiting, lambda tx, state: state)
    assert not calls_the_host(waiting, lambda tx, state: tx.advance(state, epochs=1))
    assert calls_the_host(
        waiting | {"on_nonfinite": "raise"}, lambda tx, state: tx.advance(state, epochs=1)
    )


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_step_is_lowered_for_a_device_that_is_not_there(platform):
    traced = jax.jit(trainer(to_optax(SGD))).trace(jnp.ones(2))
    assert "callback" not in traced.lower(lowering_platforms=(platform,)).as_text()


def test_a_traced_setting_that_is_out_of_range_is_an_error():
    def first_update(beta):
        tx = to_optax({"name": "adam", "lr": 1, "eps": 0, "betas": [beta, 0.5]})
        return tx.update(1.0, tx.init(0.0))[0]

    sweep = jax.jit(jax.vmap(first_update))
    assert sweep(jnp.array([0, 0.5])).tolist() == pytest.approx([-1, -1])
    with pytest.raises(Exception, match=r"betas\[0\]: got the traced value 1.5.*>= 0 and < 1"):
        sweep(jnp.array([0.5, 1.5])).block_until_ready()
    tx = to_optax("sgd")

    def update_at(lr, least):
        fresh = tx.init(0.0)
        state = jax.lax.cond(lr > least, lambda: tx.with_lr(fresh, lr), lambda: fresh)
        return tx.update(1.0, state)[0]

    sweep, rates = jax.vmap(update_at, (0, None)), jnp.array([1.0, -1.0])
    assert sweep(rates, 0).tolist() == pytest.approx([-1, -1e-3])
    with pytest.raises(SpecError, match="lr: got the traced value -1"):
        sweep(rates, -2)


def test_a_partial_restore_of_an_earlier_state_is_an_error_in_an_exported_step_too():
    tx = to_optax("adam")
    restored = dataclasses.replace(tx.init(0.0), table=jnp.array(1e-3))
    with pytest.raises(CheckpointError, match=r"tx.migrate"):
        jax.export.export(jax.jit(tx.update))(1.0, restored)


def test_meta_gradients_pass_the_alarms_which_keep_no_tracer():
    def final(lr):
        return trainer(to_optax(SGD | {"lr": lr}))(jnp.ones(4))

    with jax.checking_leaks():
        assert jax.jit(jax.vmap(jax.grad(final)))(jnp.array([0.5])) == -4
