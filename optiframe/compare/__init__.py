"""Runs two optimizers on the same gradients, and tells why they differ."""
