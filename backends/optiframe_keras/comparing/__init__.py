"""Runs a person's own optimizer for `compare`."""
