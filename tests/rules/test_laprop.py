"""laprop and the dreamer preset. tests/hosts compares the rule with timm's and HeavyBall's."""

import numpy as np
import pytest

from support import make, run
from support.problem import draw, relative_error

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize(("lr_in_momentum", "second"), [(False, 1 / 2), (True, 11 / 14)])
def test_two_steps_by_hand(lr_in_momentum, second):
    """v/c2 is 1 and then 16, so u is 1/2 and then -1. The rates are 1 and 3."""
    rate = {"schedule": "piecewise", "boundaries": [1], "values": [1, 3]}
    spec = {"name": "laprop", "lr": rate, "betas": [0.5, 0.6], "eps": 1}
    optimizer = make("numpy", spec | {"lr_in_momentum": lr_in_momentum}, {"w": 0})
    assert run(optimizer, [{"w": 1}])["w"] == pytest.approx(-0.5, abs=1e-14)
    assert run(optimizer, [{"w": -5}])["w"] == pytest.approx(-0.5 + 3 * second, abs=1e-14)


def test_the_dreamer_preset_is_clipping_then_rms_then_momentum():
    import jax
    import optax

    def clipped(grads, params):
        def one(g, p):
            limit = 0.3 * jax.numpy.maximum(optax.tree.norm(p), 1e-3)
            return optax.clip_by_global_norm(limit).update(g, ())[0]

        return jax.tree.map(one, grads, params)

    tx = optax.chain(
        optax.stateless(clipped),
        optax.scale_by_rms(0.999, 1e-20, eps_in_sqrt=False, bias_correction=True),
        optax.ema(0.9),
        optax.scale_by_learning_rate(lambda n: 4e-5 * jax.numpy.minimum(n.astype(float) / 1000, 1)),
    )
    start, grads = draw(1010, {"w": (3, 4), "zero": (4,), "faint": (4,)})
    start["zero"] *= 0  # Its limit starts at the floor.
    for step, grad in enumerate(grads):
        grad["w"] *= 0.1 if step % 3 else 1  # Only some are clipped.
        grad["faint"] *= 1e-20  # Only here does epsilon show.

    def step(carry, grad):
        updates, state = tx.update(grad, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    stacked = {name: np.stack([grad[name] for grad in grads]) for name in start}
    (expected, _), _ = jax.lax.scan(step, (start, tx.init(start)), stacked)
    assert relative_error(run(make("numpy", "dreamer", start), grads), expected, start) < 1e-11
