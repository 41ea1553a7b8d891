"""Adopting, reading, building and comparing the stock optimizers of torch."""
