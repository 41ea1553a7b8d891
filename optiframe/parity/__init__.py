"""The parity check: one network, trained on each framework from equal weights and batches."""

from optiframe.parity.check import check_parity, measure
from optiframe.parity.report import Report

__all__ = ["Report", "check_parity", "measure"]
