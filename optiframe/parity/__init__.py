"""The parity check: one network, trained on each framework from equal weights and batches.

The *first* network, or *original*, is the reference, and each other one is a *port*. A *call* is
one run of a layer, and a *link* joins two calls that correspond. A *watched* pass records calls.
"""

from optiframe.parity.check import check_parity, measure
from optiframe.parity.recording import record
from optiframe.parity.report import Cause, Report

__all__ = ["Cause", "Report", "check_parity", "measure", "record"]
