"""Reading, building and adopting the stock optimizers of optax."""
