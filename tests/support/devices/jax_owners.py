"""Checks that each matrix has one owner among four host devices. Arguments name the checks."""

import functools
import runpy
import sys
from unittest import mock

import jax
import numpy as np
import optax
from jax import P
from jax.sharding import AxisType, NamedSharding

import optiframe
from optiframe_jax.step import owners
from support import ROOT, devices
from support.scanning import stepper

BENCHMARK = runpy.run_path(str(ROOT / "benchmarks/jax_owners.py"))
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
STACKS = {"parameters": [{"match": "stack*", "stacked": 1, "role": "kernel"}]}
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


@optiframe.register_rule("whitened")
class Whitened(optiframe.Rule, frozen=True):
    """A user's matrix rule, which is written for one array library and cannot be recorded."""

    def slots(self, shape):
        return {"m": optiframe.Slot()}

    def update(self, xp, p, g, s, k):
        m = 0.9 * s["m"] + g
        gram = xp.lib.einsum("ij,kj->ik", m, m) + xp.lib.eye(m.shape[0], dtype=m.dtype)
        return -k["lr"] * xp.lib.linalg.solve(gram, m), {"m": m}


def mesh_of(kind, *shape):
    return jax.make_mesh(shape or (4,), ("a", "b")[: len(shape) or 1], (kind,) * (len(shape) or 1))


def drawn(layout, seed):
    """`layout` has each kernel's shape and sharding."""
    rng = np.random.default_rng(seed)
    return {name: {"kernel": rng.normal(size=shape)} for name, (shape, _) in layout.items()}


def placed(mesh, layout, tree):
    return {
        name: jax.device_put(x, NamedSharding(mesh, layout[name][1])) for name, x in tree.items()
    }


def alike(count, shape, spec, name="layer"):
    return {f"{name}{number}": (shape, spec) for number in range(count)}


def counts(spec, mesh, layout):
    params = drawn(layout, 0)
    params = placed(mesh, layout, params) if mesh else jax.device_put(params)
    return BENCHMARK["counted"](BENCHMARK["compiled_step"](spec, params), 4)


def assert_close(found, expected, tolerance=1e-9):
    close = functools.partial(np.testing.assert_allclose, rtol=0, atol=tolerance)
    jax.tree.map(close, jax.device_get(found), jax.device_get(expected))


def assert_sharded_alike(new, old):
    for x, before in zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True):
        if before.committed:
            assert x.sharding.is_equivalent_to(before.sharding, x.ndim), (x.shape, x.sharding)


def assert_runs_as_numpy(spec, mesh, layout, absent=()):
    """Five steps, of which the third is skipped."""
    tx, reference = optiframe.to_optax(spec), optiframe.Optimizer(spec, drawn(layout, 0))
    params, step = placed(mesh, layout, drawn(layout, 0)), jax.jit(stepper(tx))
    first = carry = params, tx.init(params)
    carry = jax.tree.map(lambda x: x if x.committed else placed_everywhere(mesh, x), carry)
    for call in range(1, 6):
        grads = drawn(layout, call)
        grads[min(grads)]["kernel"].flat[-1] *= np.inf if call == 3 else 1
        gone = dict.fromkeys(absent, {"kernel": None})  # noqa: RUF024
        reference.step(grads | gone)
        carry, _ = step(carry, placed(mesh, layout, grads) | gone)
        assert_sharded_alike(carry, first)
    assert_close(carry[0], reference.params)


def placed_everywhere(mesh, x):
    return jax.device_put(x, NamedSharding(mesh, P()))


@check
def a_device_makes_a_quarter_of_the_products():
    for spec, mesh, layout in [
        ("muon", mesh_of(AUTO), alike(8, (8, 12), P("a"))),
        ("muon", mesh_of(EXPLICIT), alike(4, (8, 12), P())),
        ("soap", mesh_of(AUTO), alike(4, (8, 12), P())),
        ("whitened", mesh_of(EXPLICIT, 2, 2), alike(4, (8, 12), P("a", "b"))),
        ({"name": "muon", **STACKS}, mesh_of(AUTO), alike(2, (2, 8, 12), P(), "stack")),
        ({"name": "muon", "clip_update": 0.1}, mesh_of(AUTO), alike(4, (8, 12), P())),
    ]:
        share = counts(spec, mesh, layout)["multiplications"]
        one = dict([min(layout.items())])  # All are alike, and one compiles sooner.
        share /= len(layout) * counts(spec, None, one)["multiplications"]
        assert 0.2 < share < 0.32, (spec, share)


@check
def collectives_follow_the_shapes():
    def model(count):
        return alike(count, (8, 12), P("a")) | alike(
            count, (3, 3, 4, 8), P(None, None, "a"), "conv"
        )

    rates = [{"match": f"layer{n}/*", "lr_scale": 0.9**n} for n in range(4)]
    spec, size = {"name": "muon", "groups": rates, "on_nonfinite": "ignore"}, 8 * 12 + 9 * 4 * 8
    found = counts(spec, mesh_of(AUTO), model(8))
    assert found["collectives"] == found["all-to-all"] == 4, found
    # One tensor goes each way. A device holds a quarter of it, and keeps a quarter of that.
    assert found["bytes"] == 2 * 8 * size * 8 * 3 / 16, found
    crossed = alike(4, (8, 8), P("a")) | alike(4, (8, 8), P(None, "a"), "other")
    assert counts(spec, mesh_of(EXPLICIT), crossed)["all-to-all"] == 4
    spec = {"name": "muon", "on_nonfinite": "ignore", **STACKS}
    for kind, name in [(AUTO, "stack_of_experts"), (EXPLICIT, "stack")]:
        assert not counts(spec, mesh_of(kind), alike(2, (4, 8, 12), P("a"), name))["collectives"]
    found = counts(spec, mesh_of(AUTO, 2, 2), alike(3, (4, 8, 12), P(None, "a", "b"), "stack"))
    assert found["collectives"] == found["all-to-all"] == 4, found


@check
def matrices_that_are_split_another_way_are_resharded_together():
    spec, ways = {"name": "muon", "on_nonfinite": "ignore"}, (P(None, "a"), P("a"))
    named = {f"layer{n}_{x}": ((8, 8), ways[x == "o"]) for n in range(5) for x in "koq"}
    numbered = {f"dense{n}": ((8, 8), ways[n % 4 == 3]) for n in range(16)}
    for layout in (named, numbered):
        found = counts(spec, mesh_of(AUTO), layout)
        assert found["collectives"] == found["all-to-all"] == 4, found


@check
def rounds_bound_the_temporaries():
    def compiled(count):
        layout = alike(count, (32, 32), P("a"))
        return BENCHMARK["compiled_step"](spec, placed(mesh_of(AUTO), layout, drawn(layout, 0)))

    spec = {"name": "whitened", "on_nonfinite": "ignore"}
    with mock.patch.object(owners, "ROUND_ELEMENTS", 32 * 32):
        steps = compiled(8), compiled(16)
    assert [BENCHMARK["counted"](x, 4)["collectives"] for x in steps] == [4, 8]
    few, many = (x.memory_analysis().temp_size_in_bytes for x in steps)
    # Element-wise work keeps a shard of each further matrix. A single round keeps over three.
    assert many - few < 1.5 * 8 * (32 * 32 * 8 / 4), (few, many)


@check
def init_shards_large_preconditioners_on_automatic_axes():
    def specs(mesh, rows, spec):
        layout = alike(1, (rows, 4), spec)
        state = optiframe.to_optax("soap").init(placed(mesh, layout, drawn(layout, 0)))
        slots = state.slots["layer0/kernel"].items()
        return {n: x.sharding.spec for n, x in slots if x.committed and x.shape != (rows, 4)}

    assert specs(mesh_of(AUTO), 256, P(None, "a")) == {"gram1": P("a"), "basis1": P("a")}
    assert specs(mesh_of(AUTO, 2, 2), 256, P("b", "a"))["gram1"] == P("a", "b")
    assert not specs(mesh_of(AUTO), 257, P(None, "a"))
    assert not specs(mesh_of(AUTO), 256, P())
    assert not specs(mesh_of(EXPLICIT), 256, P("a"))


@check
def the_numbers_are_those_of_one_device():
    # Five rows cannot be split, and no shape has a matrix for each device.
    uneven = alike(3, (8, 12), P("a")) | alike(1, (5, 8), P(None, "a"), "odd")
    uneven |= alike(1, (8, 12), P(None, "a"), "turned") | alike(1, (3, 5), P(), "whole")
    assert_runs_as_numpy(devices.SPECS["muon"], mesh_of(AUTO), uneven, ["layer1"])
    with mock.patch.object(owners, "ROUND_ELEMENTS", 100):
        assert_runs_as_numpy({"name": "whitened", "accumulate": 2}, mesh_of(EXPLICIT), uneven)
    stacks = alike(2, (3, 8, 4), P(None, "a", "b"), "stack") | alike(1, (8, 4), P("b"))
    stacks |= alike(1, (4, 8, 4), P(None, "b"), "stack_a") | alike(
        1, (4, 8, 4), P(), "stack_of_experts"
    )
    spec = {"name": "normuon", "clip_update": 0.01, "bare_outputs": "last", **STACKS}
    with mock.patch.object(owners, "ROUND_ELEMENTS", 100):
        assert_runs_as_numpy(spec, mesh_of(AUTO, 2, 2), stacks)
    spec = {"name": "soap", "precondition_frequency": 2, "eps": 1e-4, **STACKS}
    assert_runs_as_numpy(spec, mesh_of(EXPLICIT), alike(1, (5, 8, 4), P(None, "a"), "stack"))


@check
def what_is_replicated_stays_so_beside_what_is_split():
    layout = alike(2, (8, 12), P("a", "b")) | alike(1, (8, 12), P(), "whole")
    layout |= alike(1, (8, 12), P("a"), "rows")
    assert_runs_as_numpy("normuon", mesh_of(AUTO, 2, 2), layout)


@check
@mock.patch.object(owners, "ROUND_ELEMENTS", 1)
def transformed_steps_stay_where_they_are():
    tx, layout = optiframe.to_optax("muon"), alike(2, (4, 6), P())

    def train(params, grads):
        return jax.lax.scan(stepper(tx), (params, tx.init(params)), grads)[0][0]

    def slope(params, grads):
        return jax.grad(lambda x: optax.tree.vdot(train(params, x), params))(grads)

    params = drawn(alike(2, (4, 4, 6), P()), 0)
    grads = drawn(alike(2, (4, 2, 4, 6), P()), 1)
    expected = jax.jit(jax.vmap(train))(params, grads)
    members = jax.device_put((params, grads), NamedSharding(mesh_of(AUTO), P("a")))
    step = jax.jit(jax.vmap(train)).lower(*members).compile()
    assert BENCHMARK["counted"](step, 4)["bytes"] < 4 * 6 * 8  # Only the alarms' flags travel.
    assert_close(step(*members), expected)
    update, arguments = jax.jit(jax.vmap(tx.update)), (params, jax.vmap(tx.init)(params), params)
    with jax.set_mesh(mesh_of(EXPLICIT)):
        found, _ = update(*jax.device_put(arguments, P("a")))
    assert_close(found, update(*arguments)[0])
    assert_close(jax.pmap(train)(params, grads), expected)
    one = jax.tree.map(lambda x: x[0], (params, grads))
    spread = placed(mesh_of(EXPLICIT), layout, one[0]), placed(mesh_of(EXPLICIT), layout, one[1])
    assert_close(jax.jit(train)(*spread), jax.tree.map(lambda x: x[0], expected))
    assert_close(jax.jit(slope)(*spread), jax.jit(slope)(*one))


@check
def an_update_that_reads_no_weights_needs_none():
    tx, grads = (
        optiframe.to_optax({"name": "muon", "weight_decay": 0}),
        drawn(alike(1, (4, 6), P()), 0),
    )
    with jax.set_mesh(mesh_of(AUTO)):
        found, _ = jax.jit(tx.update)(grads, tx.init(grads))
    assert_close(found, jax.jit(tx.update)(grads, tx.init(grads))[0])


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_enable_x64", True)
    for name in sys.argv[1:] or CHECKS:
        CHECKS[name]()
