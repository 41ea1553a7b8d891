"""An optax update as the body of a `scan`."""

import optax


def stepper(tx):
    def step(carry, grads):
        updates, state = tx.update(grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return step
