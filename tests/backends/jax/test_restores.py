"""Weights and states that come back from elsewhere, through the optax API."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from flax.training import checkpoints

from optiframe import CheckpointError, OptiframeWarning, to_optax
from support import earlier_roles, release

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("error::optiframe.OptiframeWarning")]
W = {"w": jnp.ones(3)}


def stepper(tx, wrap=jax.jit):
    @wrap
    def step(params, state, grad=1.0):
        grads = jax.tree.map(lambda x: jnp.full_like(x, grad), params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def after(count, step, *run):
    for _ in range(count):
        run = step(*run)
    return run


@pytest.mark.parametrize(
    ("spec", "wrap"),
    [("ranger", lambda f: f), *((x, jax.jit) for x in ("ranger", "schedule_free_sgd", "ftrl"))],
)
def test_replaced_weights_are_not_pulled_back(spec, wrap):
    tx = to_optax({"extends" if spec == "ranger" else "name": spec, "lr": 0.001})
    step = stepper(tx, wrap)
    state = after(5, step, W, tx.init(W))[1]
    np.testing.assert_allclose(after(2, step, {"w": jnp.full(3, 10.0)}, state)[0]["w"], 10, atol=1)


def test_replaced_16_bit_weights_go_on_as_after_resync():
    tx, start = to_optax({"name": "sgd", "lr": 2**-10}), {"w": jnp.full(1, 1.5, jnp.bfloat16)}
    step, loaded = stepper(tx), {"w": jnp.full(1, 1.25, jnp.bfloat16)}
    state = after(4, step, start, tx.init(start))[1]
    assert step(start, state)[0]["w"] == 1.5 - 2**-7
    assert step(loaded, state)[0]["w"] == step(loaded, tx.resync(state, loaded))[0]["w"] == 1.25


def test_clamped_weights_keep_their_slow_weights_and_only_a_replaced_member_does_not():
    tx = to_optax({"name": "sgd", "lr": 1, "lookahead": {"period": 2, "step_size": 0.5}})
    step, start = jax.vmap(stepper(tx)), jnp.ones(2)
    params, state = step(start, jax.vmap(tx.init)(start))
    assert params.tolist() == [0, 0]
    # From 0.5 to -0.5, and halfway back to 1. From 10 to 9, and halfway back to 10.
    assert step(jnp.array([0.5, 10]), state)[0].tolist() == [0.25, 9.5]


def test_updates_without_the_parameters_leave_no_stale_sample():
    tx = to_optax("cocob")
    step = stepper(tx)

    def blind(params, state):
        updates, state = tx.update(W, state)
        return optax.apply_updates(params, updates), state

    mixed = step(*after(30, jax.jit(blind), *step(W, tx.init(W))))[0]
    np.testing.assert_allclose(mixed["w"], after(32, step, W, tx.init(W))[0]["w"], rtol=1e-5)


def by_flax(state, tx, folder):
    return serialization.from_bytes(tx.init(W), serialization.to_bytes(state))


def by_orbax(state, tx, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "state", tx.init(W))


def by_migrate(state, tx, folder):
    return tx.migrate(state, tx.init(W))


def by_pickle(state, tx, folder):
    return pickle.loads(pickle.dumps(state))


each_way = pytest.mark.parametrize("restore", [by_flax, by_orbax, by_migrate, by_pickle])
OLD = {"name": "adam", "lr": {"schedule": "linear", "peak": 1e-2, "steps": 10}, "clip_norm": 9}
NEW = OLD | {"lr": {"schedule": "linear", "peak": 1e-4, "steps": 1000}, "betas": [0.5, 0.999]}


@pytest.fixture(scope="module")
def written():
    tx = to_optax(OLD)
    state = after(5, stepper(tx), W, tx.init(W))[1]
    return tx.with_hyperparams(state, lr=0.5, betas=(0.8, 0.99), eps=0.25)


@each_way
def test_another_spec_wins_where_it_differs_and_says_so_once(restore, written, tmp_path):
    tx = to_optax(NEW)
    with pytest.warns(OptiframeWarning, match=r"lr was written as 0.5.*betas\[0\]") as caught:
        state = restore(written, tx, tmp_path)
        assert tx.hyperparams(state)["lr"] == pytest.approx(1e-4)
        step = stepper(tx)
        state = jax.block_until_ready(step(W, state)[1])
        assert tx.metrics(state)["lr"] == pytest.approx(9.95e-5)
        state = jax.block_until_ready(step(W, state)[1])
    assert [x.category for x in caught].count(OptiframeWarning) == 1
    found = tx.hyperparams(state)
    assert [*found["betas"], found["eps"]] == pytest.approx([0.5, 0.99, 0.25])


def test_the_same_spec_keeps_a_written_rate(written):
    tx = to_optax(OLD)
    assert tx.metrics(tx.update(W, by_flax(written, tx, None), W)[1])["lr"] == pytest.approx(0.25)


def test_a_rate_that_is_written_after_the_restore_counts(written):
    tx = to_optax(NEW)
    state = tx.with_lr(by_flax(written, tx, None), 2.0)
    with pytest.warns(OptiframeWarning, match=r"betas\[0\]"):
        assert tx.metrics(tx.update(W, state, W)[1])["lr"] == pytest.approx(1.99)


@each_way
def test_slots_that_would_change_their_meaning_are_refused(restore, tmp_path):
    old, new = (
        to_optax({"name": "sgd", "momentum": 0.9, "lr_in_momentum": x}) for x in (False, True)
    )
    with pytest.raises(CheckpointError, match="another meaning"):
        new.update(W, restore(old.update(W, old.init(W))[1], new, tmp_path))


def test_so_are_those_of_a_groups_own_rule():
    rules = ({"name": "sgd", "momentum": 0.9, "lr_in_momentum": x} for x in (False, True))
    old, new = (to_optax({"name": "adam", "groups": [{"match": "w", "rule": x}]}) for x in rules)
    with pytest.raises(CheckpointError, match=r"of the group.*another meaning"):
        new.update(W, by_flax(old.update(W, old.init(W))[1], new, None))


def test_an_earlier_state_tells_its_rate_and_so_gives_way_to_another(float64):
    case = release.RUNS["optax-adamw.msgpack"]
    path = release.FOLDERS[-1] / "optax-adamw.msgpack"
    saved = serialization.msgpack_restore(path.read_bytes())
    saved["state"]["lr"] = saved["state"]["lr"] / 2  # As a scheduler may have written it.
    same = serialization.from_state_dict(case.start(), saved)
    assert case.ours.hyperparams(same["state"])["lr"] == 0.01
    tx, params = to_optax(case.spec | {"lr": 0.25}), same["params"]
    with pytest.warns(OptiframeWarning, match="lr was 0.02 and is now 0.25"):
        state = tx.update(params, tx.migrate(saved["state"], tx.init(params)), params)[1]
    assert tx.metrics(state)["lr"] == 0.25


def test_a_transformation_that_is_made_anew_for_each_step_makes_no_noise():
    def sgd(lr):
        return to_optax({"name": "sgd", "lr": lr, "clip_value": 0.9})

    state = sgd(1.0).with_hyperparams(sgd(1.0).init(0.0), clip_value=0.5)
    for lr in (0.5, 0.25):
        update, state = sgd(lr).update(1.0, state)
        assert update == -0.5 * lr
    injected = optax.inject_hyperparams(sgd)(lambda count: 0.5**count)
    state = sgd(1.0).with_hyperparams(injected.init(0.0), clip_value=0.5)
    for lr, wrap in [(1, jax.jit), (0.5, lambda f: f), (0.25, jax.jit)]:
        update, state = wrap(injected.update)(1.0, state)
        assert update == -0.5 * lr


@pytest.mark.parametrize("folder", release.FOLDERS, ids=lambda folder: folder.name)
@pytest.mark.parametrize("name", ["optax.pickle", "optax.msgpack"])
def test_an_earlier_state_gains_the_count_of_skips_and_the_samples(folder, name):
    case = release.RUNS[name]
    with release.precision(case):
        run = case.load(folder / name)
        step, state = stepper(case.ours), run["state"][1]
        state = after(4, step, run["params"], state)[1]
        loaded = jax.tree.map(lambda x: x + 100, run["params"])
        assert min(x.min() for x in jax.tree.leaves(after(12, step, loaded, state)[0])) > 90
        with pytest.raises(Exception, match="max_skips"):
            jax.block_until_ready(after(400, lambda *x: step(*x, jnp.nan), loaded, state))


def whole_by_orbax(path, target):
    return ocp.StandardCheckpointer().restore(path, target)


def in_part_by_orbax(path, target, arguments=None):
    wanted = ocp.args.PyTreeRestore(target, arguments, partial_restore=True)
    return ocp.PyTreeCheckpointer().restore(path, args=wanted)


each_target = pytest.mark.parametrize(
    "restore", [whole_by_orbax, in_part_by_orbax, checkpoints.restore_checkpoint]
)


@each_target
@pytest.mark.parametrize("folder", release.FOLDERS, ids=lambda folder: folder.name)
def test_an_earlier_state_that_is_restored_into_a_target_names_the_remedy(folder, restore, float64):
    case = release.RUNS["optax-orbax"]
    with pytest.raises(ValueError, match=r"tx.migrate"):
        case.train(restore(folder / "optax-orbax", case.start()), 1)


@each_target
@pytest.mark.filterwarnings("ignore:.*had other roles")
def test_so_does_a_state_with_pinned_roles(restore, tmp_path, float64):
    case = earlier_roles.RUNS["optax-orbax"]
    case.save(case.load(earlier_roles.FOLDER / "optax-orbax"), tmp_path / "pinned")
    with pytest.raises(ValueError, match=r"tx.migrate"):
        case.train(restore(tmp_path / "pinned", case.start()), 1)


def test_orbax_itself_refuses_a_partial_restore_that_asks_for_shapes(tmp_path, float64):
    case = release.RUNS["optax-orbax"]
    arguments = ocp.checkpoint_utils.construct_restore_args(target := case.start())
    with pytest.raises(ValueError, match="shape"):
        in_part_by_orbax(release.SECOND_FOLDER / "optax-orbax", target, arguments)
    case.save(target, tmp_path / "today")
    assert in_part_by_orbax(tmp_path / "today", target, arguments)["state"][1].table.any()


@each_target
def test_todays_state_is_restored_into_a_target(restore, tmp_path, float64):
    case = release.RUNS["optax-orbax"]
    case.train(run := case.start(), 3)
    case.save(run, tmp_path / "today")
    restored = restore(tmp_path / "today", case.start())
    assert jax.tree.all(jax.tree.map(np.array_equal, restored, run))


@pytest.mark.filterwarnings("ignore:.*had other roles")
def test_a_pinned_state_can_be_mapped_over_and_a_stack_of_states_restored(float64):
    case = earlier_roles.RUNS["optax.msgpack"]
    state = case.load(earlier_roles.FOLDER / "optax.msgpack")["state"][1]
    zeroed = optax.tree.map_params(case.ours, jnp.zeros_like, state)
    assert state.slots["head/bias"]["average"].any()
    assert not zeroed.slots["head/bias"]["average"].any()

    tx = to_optax("ranger")
    stack = jax.vmap(lambda x: tx.update(x, tx.init(x), x)[1])({"w": jnp.ones((2, 3))})
    assert jax.tree.all(jax.tree.map(np.array_equal, by_flax(stack, tx, None), stack))


@pytest.mark.filterwarnings("ignore:.*had other roles")
def test_a_target_that_went_through_anothers_compiled_function_still_gets_its_pins(float64):
    case = earlier_roles.RUNS["optax-factored.msgpack"]
    place, path = jax.jit(lambda run: run), earlier_roles.FOLDER / "optax-factored.msgpack"
    place(release.Optax(case.spec | {"lr": 0.5}, shapes=case.shapes).start())
    target = place(case.start())
    assert target["state"][1].header.origin.spec.lr == 0.5
    with pytest.warns(OptiframeWarning, match="had other roles"):
        case.train(run := serialization.from_bytes(target, path.read_bytes()), release.AFTER)
    np.testing.assert_allclose(case.result(run), earlier_roles.results()[path.name], atol=1e-9)


def test_slips_with_a_state_name_their_remedy():
    tx = to_optax("adam")
    fresh = tx.init(W)
    saved = serialization.to_state_dict(fresh)
    with pytest.raises(CheckpointError, match="a new state as `fresh`"):
        tx.migrate(fresh, saved)
    with pytest.raises(CheckpointError, match="start at the same level"):
        tx.migrate({"opt_state": saved}, fresh)
    with pytest.raises(AttributeError, match=r"tx\.hyperparams"):
        float(fresh.lr)
