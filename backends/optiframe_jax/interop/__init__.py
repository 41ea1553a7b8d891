"""Adopting, building and comparing the stock optimizers of optax."""
