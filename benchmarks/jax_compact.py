"""The state's size, XLA's temporary memory and the step's time for each `precision.state`."""

import jax
import jax.numpy as jnp
import optax
from timing import interleaved, print_table
from workloads import ADAMW, CHAIN, MODELS, arrays

import optiframe


def compiled(spec, shapes):
    """A step with donated buffers, the bytes of its state, and a function that runs it."""
    tx = optiframe.to_optax(spec)
    params, grads = ([jnp.array(x) for x in arrays(shapes, seed)] for seed in (0, 1))
    carry = params, tx.init(params)

    def step(carry, grads):
        updates, state = tx.update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    def run():
        nonlocal carry
        carry = jax.block_until_ready(program(carry, grads))

    program = jax.jit(step, donate_argnums=0).lower(carry, grads).compile()
    return program, sum(x.nbytes for x in jax.tree.leaves(carry[1])), run


def rows():
    for name, spec in {"AdamW": ADAMW, "the full chain": CHAIN}.items():
        steps = {
            state: compiled(spec | {"precision": {"state": state}}, MODELS["large"])
            for state in ("float32", "bfloat16", "8bit")
        }
        times = interleaved({state: run for state, (*_, run) in steps.items()}, 3.0)
        for state, (program, size, _) in steps.items():
            temporary = program.memory_analysis().temp_size_in_bytes
            megabytes = (f"{x / 1e6:.1f}" for x in (size, temporary))
            yield name, state, *megabytes, f"{times[state] * 1e3:.0f}"


if __name__ == "__main__":
    print_table(["Spec", "State", "State MB", "Temporary MB", "Step ms"], rows())
