"""The parity check: one small network, trained on each framework from equal weights and batches."""

from optiframe.parity.check import Report, check_parity, measure

__all__ = ["Report", "check_parity", "measure"]
