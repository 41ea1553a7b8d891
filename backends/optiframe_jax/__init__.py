"""optiframe for JAX, optax and flax."""
