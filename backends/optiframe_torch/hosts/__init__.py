"""Adapters for the hosts that take no plain optimizer. Each module imports its host."""
