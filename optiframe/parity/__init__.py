"""The parity check: one network, trained on each framework from equal weights and batches."""

from optiframe.parity.check import check_parity, measure
from optiframe.parity.recording import record
from optiframe.parity.report import Cause, Report

__all__ = ["Cause", "Report", "check_parity", "measure", "record"]
