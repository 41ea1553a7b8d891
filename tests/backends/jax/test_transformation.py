"""The optax transformation under JAX's own transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optiframe
from optiframe import to_optax
from support import make, release, run, to_numpy
from support.problem import FULL_CHAIN, draw, relative_error
from support.scanning import stepper
from support.schedules import EXAMPLES

pytestmark = pytest.mark.usefixtures("float64")
CHAIN = {"name": "nadam", **FULL_CHAIN}


def stack(trees):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def test_vmap_over_scan_trains_independent_models():
    tx, problems = to_optax(CHAIN), [draw(200, seed=seed) for seed in range(2)]

    def train(params, grads):
        params, state = jax.lax.scan(stepper(tx), (params, tx.init(params)), grads)[0]
        return params, tx.average(state, params)

    results = jax.vmap(train)(
        stack([start for start, _ in problems]), stack([stack(g) for _, g in problems])
    )
    for member, (start, grads) in enumerate(problems):
        reference = make("numpy", CHAIN, start)
        for result, expected in zip(
            results, (run(reference, grads), reference.average), strict=True
        ):
            assert (
                relative_error({n: x[member] for n, x in result.items()}, expected, start) < 1e-10
            )


@pytest.mark.filterwarnings("error:.*donated")
@pytest.mark.parametrize(
    "rate", [EXAMPLES["ornstein_uhlenbeck"], EXAMPLES["linear"] | {"unit": "tokens"}]
)
def test_jit_with_donation_traces_once(rate):
    tx, (start, grads), traces = to_optax(CHAIN | {"lr": rate}), draw(12), []

    def step(carry, grad):
        traces.append(1)
        params, state = stepper(tx)(carry, grad)[0]
        return params, tx.advance(state, tokens=jnp.int32(2))

    params = jax.tree.map(jnp.array, start)
    carry, compiled = (params, tx.with_lr(tx.init(params), 0.05)), jax.jit(step, donate_argnums=0)
    reference = make("numpy", CHAIN | {"lr": rate}, start)
    reference.lr = 0.05
    for grad in grads:
        carry = compiled(carry, grad)
        reference.step(grad)
        reference.advance(tokens=2)
    assert len(traces) == 1
    assert relative_error(to_numpy(carry[0]), reference.params, start) < 1e-10


def test_inside_a_chain():
    ours = to_optax({"name": "sgd", "lr": 1, "lookahead": {"period": 1}, "moving_average": True})
    tx = optax.chain(optax.clip(1.0), ours, optax.identity())
    params = {"w": jnp.zeros(())}
    updates, state = tx.update({"w": jnp.array(5.0)}, tx.init(params), params, unrelated=1)
    assert (updates["w"], ours.metrics(state)["step"]) == (-0.5, 1)
    assert ours.average(ours.resync(state, {"w": jnp.array(7.0)}), params)["w"] == 7


def test_weights_loaded_after_init_are_the_initial_ones():
    tx = to_optax({"name": "sgd", "lookahead": {"period": 1}, "moving_average": True})
    state, params = tx.init({"w": jnp.zeros(())}), {"w": jnp.array(10.0)}
    assert tx.average(state, params)["w"] == 10
    params, state = stepper(tx)((params, state), {"w": jnp.zeros(())})[0]
    assert params["w"] == tx.average(state, params)["w"] == 10
    with pytest.raises(ValueError, match="lack"):
        tx.average(state, {"params": params})


def test_params_may_be_left_out_only_if_unused():
    params = {"w": jnp.ones(2)}
    adam = to_optax({"name": "adam", "lr": 1, "eps": 0, "clip_norm": 1})
    np.testing.assert_allclose(jax.jit(adam.update)(params, adam.init(params))[0]["w"], -1)
    for spec in ("adamw", "ranger", "ftrl", "lamb"):
        tx = to_optax(spec)
        with pytest.raises(ValueError, match=r"update\(grads, state, params\)"):
            tx.update(params, tx.init(params))


def test_frozen_and_missing_gradients_give_zero_updates():
    tx = to_optax({"name": "sgd", "lr": 1, "groups": [{"match": "a", "frozen": True}]})
    params = dict.fromkeys("abc", jnp.zeros(()))
    updates, _ = tx.update({"a": 1.0, "b": None, "c": 1.0}, tx.init(params), params)
    assert optax.apply_updates(params, updates) == {"a": 0, "b": 0, "c": -1}


def test_non_finite_gradients_under_jit():
    params, bad = {"w": jnp.ones(2)}, {"w": jnp.array([jnp.nan, 1])}
    tx = to_optax("ranger")
    updates, state = jax.jit(tx.update)(bad, tx.init(params), params)
    assert (updates["w"].tolist(), tx.metrics(state)["skipped"]) == ([0, 0], 1)
    tx = to_optax({"name": "adam", "on_nonfinite": "raise"})
    with pytest.raises(optiframe.NonFiniteError):
        tx.update(bad, tx.init(params), params)
    with pytest.raises(Exception, match="not finite"):
        jax.block_until_ready(jax.jit(tx.update)(bad, tx.init(params), params))


def test_the_default_check_copies_no_slot():
    tx, params = to_optax("adamw"), {"w": jnp.ones((256, 256))}
    step = jax.jit(stepper(tx), donate_argnums=0).lower((params, tx.init(params)), params)
    assert step.compile().memory_analysis().temp_size_in_bytes < params["w"].nbytes


def test_an_nnx_model_has_roles_and_trains_in_place():
    from flax import nnx

    rngs = nnx.Rngs(0)
    ones = {"bias_init": nnx.initializers.ones}
    model = nnx.Sequential(
        nnx.Embed(5, 4, rngs=rngs),
        nnx.LayerNorm(4, rngs=rngs, **ones),
        nnx.Linear(4, 2, rngs=rngs, **ones),
    )
    spec = {
        "name": "sgdw",
        "lr": 1,
        "weight_decay": {"value": 0.5, "exclude": ["norm", "embedding"]},
    }
    _, deltas = optiframe.Optimizer(spec, model).minimize(
        lambda m: 0 * m(jnp.arange(3)).sum(), return_deltas=True
    )
    assert {name for name, delta in deltas.items() if delta.any()} == {
        "layers/2/kernel",
        "layers/2/bias",
    }
    assert model.layers[2].bias[...].tolist() == [0.5, 0.5]


def test_slots_are_trees_that_optax_and_flax_can_shard():
    from flax import linen

    groups = [{"match": "big", "rule": "adafactor"}, {"match": "fixed", "frozen": True}]
    tx, axes = to_optax(CHAIN | {"groups": groups}), jax.sharding.PartitionSpec(None, "model")
    params = {name: {"kernel": jnp.ones((4, 2))} for name in ("small", "big", "fixed")}
    state = tx.init(params)
    marked = optax.tree.map_params(tx, lambda x: x + 7, state)
    assert marked.slots["small/kernel"]["exp_avg"].tolist() == [[7, 7]] * 4
    assert marked.slots["big/kernel"]["average"].min() == 8
    assert marked.slots["big/kernel"]["row_var"].max() == marked.counters["step"] == 0
    assert "fixed/kernel" not in marked.slots

    boxed = jax.tree.map(lambda x: linen.Partitioned(x, (None, "model")), params)
    specs = linen.get_partition_spec(tx.init(boxed)).slots
    assert specs.trees["exp_avg"]["small"]["kernel"] == specs.trees["slow"]["big"]["kernel"] == axes
    assert specs.by_param["big/kernel"]["row_var"] == jax.sharding.PartitionSpec()


def test_counts_follow_their_parameters_whatever_the_order_of_names():
    spec, (start, grads) = (
        CHAIN | {"accumulate": 1},
        draw(5, dict.fromkeys(map(str, range(11)), ())),
    )
    grads = [grad | {"10": None, "2": grad["2"] if n % 2 else None} for n, grad in enumerate(grads)]
    grads, tx, params = [*grads, start], to_optax(spec), list(map(jnp.asarray, start.values()))
    carry, step = (params, tx.init(params)), jax.jit(stepper(tx))
    for grad in grads:
        carry = step(carry, list(grad.values()))[0]
    np.testing.assert_allclose(
        carry[0], list(run(make("numpy", spec, start), grads).values()), 1e-12
    )


def test_under_partition_the_average_covers_our_share():
    ours = to_optax({"name": "sgd", "lr": 1, "moving_average": {"decay": 0.5}})
    tx = optax.partition({"ours": ours, "other": optax.sgd(1.0)}, {"a": "other", "b": "ours"})
    params = {"a": jnp.zeros(()), "b": jnp.zeros(())}
    params, state = stepper(tx)((params, tx.init(params)), {"a": 1.0, "b": 1.0})[0]
    assert ours.average(state, params) == {"a": -1, "b": -0.5}
    assert ours.average(ours.resync(state, params), params) == params


def test_a_pickle_of_format_1_counts_for_each_parameter_and_can_be_migrated():
    case = release.RUNS["optax.pickle"]
    saved = case.load(release.FOLDER / "optax.pickle")
    grads = saved["params"] | {"head": {"kernel": None, "bias": None}}
    state = case.ours.update(grads, saved["state"][1], saved["params"])[1]
    assert optax.tree.get(state, "tally_seen").tolist() == [0] * 4
    for _ in range(2):
        state = case.ours.update(grads, state, saved["params"])[1]
    assert optax.tree.get(state, "tally_step").tolist() == [5, 5, 4, 4]
    migrated = case.ours.migrate(saved, case.start())
    assert jax.tree.structure(migrated) == jax.tree.structure(case.start())
    assert jax.tree.all(
        jax.tree.map(np.array_equal, case.ours.migrate(migrated, migrated), migrated)
    )
    with pytest.raises(optiframe.CheckpointError, match="has no"):
        case.ours.migrate(saved["state"], case.start())


def test_new_slots_under_a_runs_count_take_a_first_step():
    tx, params = to_optax({"name": "adam", "lr": 1, "eps": 0}), {"w": jnp.ones(2)}
    state = optax.tree.set(tx.init(params), step=jnp.array(3000))
    updates, state = jax.jit(tx.update)(params, state, params)
    np.testing.assert_allclose(updates["w"], -1, 1e-12)
    assert optax.tree.get(state, "step") == 3001


def test_a_slot_is_set_through_optax_and_not_by_assignment():
    tx, params = to_optax({"name": "sgd", "lr": 1, "momentum": 0.5}), {"w": jnp.ones(())}
    state = tx.update(params, tx.init(params), params)[1]
    with pytest.raises(TypeError, match=r"optax\.tree\.set"):
        state.slots["w"]["momentum_buffer"] = jnp.array(8.0)
    state = optax.tree.set(state, momentum_buffer={"w": jnp.array(8.0)})
    updates, state = tx.update(params, state, params)
    assert (updates["w"], state.slots["w"]["momentum_buffer"]) == (-5, 5)


def test_a_share_of_no_parameters_can_be_read_and_saved(tmp_path):
    from orbax import checkpoint

    ours, params = to_optax(CHAIN), {"a": jnp.ones(())}
    tx = optax.partition({"ours": ours, "other": optax.sgd(1.0)}, {"a": "other"})
    state = tx.update(params, tx.init(params), params)[1]
    with checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        assert ours.metrics(checkpointer.restore(tmp_path / "state", state))["step"] == 0


def test_vectors_that_an_explicit_mesh_of_one_device_shards_differently():
    mesh = jax.make_mesh((1,), ("model",), (jax.sharding.AxisType.Explicit,))
    layouts = {"split": jax.P("model"), "whole": jax.P()}
    params = {
        n: jax.device_put(jnp.ones(2), jax.NamedSharding(mesh, x)) for n, x in layouts.items()
    }
    tx = to_optax("adam")
    assert tx.metrics(jax.jit(tx.update)(params, tx.init(params), params)[1])["grad_norm"] == 2
