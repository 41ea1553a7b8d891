"""optiframe against optax under `jit`, with donated buffers."""

import jax
import jax.numpy as jnp
import optax
from timing import LEGEND, cell, interleaved, print_table
from workloads import ADAMW, CHAIN, MODELS, SECONDS, arrays, unchecked

import optiframe


def runner(step, carry, shapes):
    grads = [jnp.array(x) for x in arrays(shapes, 1)]
    compiled = jax.jit(step, donate_argnums=0)

    def run():
        nonlocal carry
        carry = jax.block_until_ready(compiled(carry, grads))

    return run


def fresh(shapes):
    return [jnp.array(x) for x in arrays(shapes, 0)]


def plain(tx, shapes):
    def step(carry, grads):
        params, state = carry
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = fresh(shapes)
    # The state of optax's prodigy holds the parameters, which cannot be donated twice.
    return runner(step, (params, tx.init(fresh(shapes))), shapes)


def stock_chain(shapes):
    inner = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3, weight_decay=0.01))

    # optax.lookahead does not hand the parameters to the inner transformation; AdamW needs them.
    def step(carry, grads):
        params, state, average = carry
        fast = optax.GradientTransformation(
            inner.init, lambda g, s, _=None: inner.update(g, s, params.fast)
        )
        updates, state = optax.lookahead(fast, 6, 0.5).update(grads, state, params)
        params = optax.apply_updates(params, updates)
        return params, state, optax.incremental_update(params.fast, average, 0.01)

    params = optax.LookaheadParams(fresh(shapes), fresh(shapes))
    return runner(
        step, (params, optax.lookahead(inner, 6, 0.5).init(params), fresh(shapes)), shapes
    )


def stock_adamw(shapes):
    return plain(optax.adamw(1e-3, weight_decay=0.01), shapes)


def adamw_by_hand(shapes):
    """With our check for non-finite gradients, written so that XLA copies no moment."""

    def step(carry, grads):
        params, first, second, count, skipped = carry
        squares = (jnp.sum(jnp.square(jax.lax.optimization_barrier(g))) for g in grads)
        ok, t = jnp.isfinite(jnp.sqrt(sum(squares))), count + 1
        size, correction = 1e-3 / (1 - 0.9**t), jax.lax.rsqrt(1 - 0.999**t)
        first = jax.tree.map(lambda m, g: jnp.where(ok, m + 0.1 * (g - m), m), first, grads)
        second = jax.tree.map(lambda v, g: jnp.where(ok, v + 1e-3 * (g * g - v), v), second, grads)

        def moved(p, m, v):
            return jnp.where(ok, p - 1e-5 * p - size * m / (jnp.sqrt(v) * correction + 1e-8), p)

        return jax.tree.map(moved, params, first, second), first, second, count + ok, skipped + ~ok

    moments = ([jnp.zeros(shape) for shape in shapes] for _ in range(2))
    return runner(step, (fresh(shapes), *moments, jnp.int32(0), jnp.int32(0)), shapes)


def row_by_hand(models):
    yield "AdamW"
    for size, shapes in models.items():
        candidates = {
            "ours": plain(optiframe.to_optax(ADAMW), shapes),
            "hand": adamw_by_hand(shapes),
        }
        t = interleaved(candidates, 3 * SECONDS[size])
        yield f"{t['hand'] / t['ours']:.2f}"


def row(label, spec, stock, models):
    yield label
    for size, shapes in models.items():
        ours = {"ours": spec, "unchecked": unchecked(spec)}
        candidates = {name: plain(optiframe.to_optax(s), shapes) for name, s in ours.items()}
        t = interleaved(candidates | {"stock": stock(shapes)}, SECONDS[size])
        yield cell(t["stock"], t)


def main():
    print(LEGEND)
    rows = [("AdamW", ADAMW, stock_adamw), ("chain", CHAIN, stock_chain)]
    print_table(["JAX against optax", *MODELS], (row(*x, MODELS) for x in rows))
    print_table(["A hand-written step's time over ours", *MODELS], [row_by_hand(MODELS)])


if __name__ == "__main__":
    main()
