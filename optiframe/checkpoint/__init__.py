"""Checkpoint files, and fitting saved state to an optimizer on any framework."""

from optiframe.checkpoint.file import read_spec
from optiframe.checkpoint.native import adopt, load, save

__all__ = ["adopt", "load", "read_spec", "save"]
