"""Runs two optimizers on the same gradients, and tells why they differ."""

from optiframe.comparing.report import Comparison, Finding
from optiframe.comparing.verdict import compare

__all__ = ["Comparison", "Finding", "compare"]
