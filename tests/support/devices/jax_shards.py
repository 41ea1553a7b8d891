"""Sharded arrays on two host devices, with the automatic and the explicit kind of mesh axis."""

from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import optiframe
from optiframe import checkpoint
from optiframe.base.trees import flatten
from support import devices

CASES = [
    *(("optax", case) for case in ("lamb", "muon", "accumulating")),
    *(("explicit", case) for case in ("adamw", "adafactor", "soap")),
]
# The hidden units are split, so each kernel is sharded along another axis.
LAYOUT = {"fc1": {"kernel": (None, "d"), "bias": ("d",)}, "fc2": {"kernel": ("d",), "bias": ()}}


def loss(params, x, y, poison):
    fc1, fc2 = params["fc1"], params["fc2"]
    outputs = jnp.tanh(x @ fc1["kernel"] + fc1["bias"]) @ fc2["kernel"] + fc2["bias"]
    return jnp.mean((outputs - y) ** 2) + poison * fc1["bias"][-1]


gradients = jax.jit(jax.grad(loss))


def placed(mesh, array, *axes):
    return jax.device_put(array, NamedSharding(mesh, PartitionSpec(*axes)))


def sharded(mesh, tree):
    return jax.tree.map(lambda x, axes: placed(mesh, x, *axes), tree, LAYOUT)


def check_sharded(params, slots):
    for name, param in flatten(params).items():
        assert param.sharding.is_fully_replicated == (name == "fc2/bias"), name
        for slot, value in slots.get(name, {}).items():
            if value.shape == param.shape:
                assert value.sharding.is_equivalent_to(param.sharding, param.ndim), (name, slot)


def run_optax(case, mesh):
    tx = optiframe.to_optax(devices.SPECS[case])

    @jax.jit
    def step(params, state, x, y, poison):
        updates, state = tx.update(gradients(params, x, y, poison), state, params)
        return optax.apply_updates(params, updates), state

    params = sharded(mesh, devices.first_params())
    state = tx.init(params)
    for calls, stage in [(devices.FIRST, "middle"), (devices.REST, "end")]:
        for call in calls:
            check_sharded(params, state.slots)
            x, y, poison = devices.batch(call)
            params, state = step(params, state, placed(mesh, x, "d"), placed(mesh, y, "d"), poison)
        checkpoint.save(f"optax-{case}-{stage}", tx, params, state=state, params=True)
        if (case, stage) == ("lamb", "middle"):
            with ocp.StandardCheckpointer() as saver:
                saver.save(Path("orbax").absolute(), (params, state))
        params, state = checkpoint.load(f"optax-{case}-{stage}", tx, params, state=state)


def run_explicit(case, mesh):
    optimizer = optiframe.Optimizer(devices.SPECS[case], sharded(mesh, devices.first_params()))
    for calls, stage in [(devices.FIRST, "middle"), (devices.REST, "end")]:
        for call in calls:
            grads = gradients(jax.device_get(optimizer.params), *devices.batch(call))
            optimizer.step(sharded(mesh, grads))
        slots = zip(flatten(optimizer.params), optimizer.driver.storage.state.slots, strict=True)
        check_sharded(optimizer.params, dict(slots))
        optimizer.save(f"explicit-{case}-{stage}", params=True)
        optimizer.load(f"explicit-{case}-{stage}")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_enable_x64", True)
    for way, case in CASES:
        axis_type, run = (
            (AxisType.Auto, run_optax) if way == "optax" else (AxisType.Explicit, run_explicit)
        )
        run(case, jax.make_mesh((2,), ("d",), (axis_type,)))
