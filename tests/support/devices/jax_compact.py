"""Checks of compact state on four host devices."""

import jax
import numpy as np
from jax import P

import optiframe
from support.devices.jax_owners import (
    AUTO,
    BENCHMARK,
    EXPLICIT,
    alike,
    assert_close,
    assert_sharded_alike,
    drawn,
    mesh_of,
    placed,
)
from support.scanning import stepper

LAYOUT = {
    "rows": ((16, 256), P("a")),
    "columns": ((4, 1024), P(None, "a")),
    "cut": ((8, 768), P(None, "a")),  # Three blocks lie across four devices.
    "heads": ((32, 8, 16), P(None, None, "a")),
}
SCALES = {"rows": P("a"), "columns": P(None, "a"), "cut": P(), "heads": P()}


def compact(name, state="8bit"):
    return {"name": name, "on_nonfinite": "ignore", "precision": {"state": state}}


def traffic_of_a_run_like_one_devices(spec, mesh, layout):
    tx, params = optiframe.to_optax(spec), placed(mesh, layout, drawn(layout, 0))
    step, first = jax.jit(stepper(tx)), (params, tx.init(params))
    step = step.lower(first, params).compile()
    carry, reference = first, optiframe.Optimizer(spec, drawn(layout, 0))
    for call in (1, 2, 3):
        carry, _ = step(carry, placed(mesh, layout, drawn(layout, call)))
        reference.step(drawn(layout, call))
    assert_sharded_alike(carry, first)
    assert_close(carry[0], reference.params)
    return BENCHMARK["counted"](step, 4)


def scales_follow_their_parameter(kind):
    tx, mesh = optiframe.to_optax(compact("adam")), mesh_of(kind)
    init = tx.init if kind == AUTO else jax.jit(tx.init)
    params = placed(mesh, LAYOUT, drawn(LAYOUT, 0))
    with jax.set_mesh(mesh):
        slots = init(params).slots
    for name, spec in SCALES.items():
        scales = slots[f"{name}/kernel"]["exp_avg_scales"]
        assert scales.sharding.is_equivalent_to(jax.NamedSharding(mesh, spec), 2), name


def no_slot_is_gathered(kind):
    found = traffic_of_a_run_like_one_devices(compact("adam"), mesh_of(kind), LAYOUT)
    least = min(np.prod(shape) for shape, _ in LAYOUT.values())
    assert found["bytes"] < 3 / 4 * least * 8, found


def muon_still_sends_one_tensor_each_way(state):
    layout = alike(4, (8, 1024), P(None, "a"))
    found = traffic_of_a_run_like_one_devices(compact("muon", state), mesh_of(AUTO), layout)
    assert found["collectives"] == found["all-to-all"] == 2, found


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_enable_x64", True)
    for kind in (AUTO, EXPLICIT):
        scales_follow_their_parameter(kind)
        no_slot_is_gathered(kind)
    for state in ("bfloat16", "8bit"):
        muon_still_sends_one_tensor_each_way(state)
