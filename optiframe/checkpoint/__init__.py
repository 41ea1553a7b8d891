"""Checkpoint files, and matching saved state to an optimizer on any framework."""

from optiframe.checkpoint.file import read_spec

__all__ = ["read_spec"]
