"""Schedules: pure functions of a count, written once for every backend."""

from optiframe.schedules import composite, curves, cycles, noise
from optiframe.schedules.base import (
    KINDS,
    UNITS,
    Function,
    Schedule,
    Value,
    evaluate,
    nominal,
    read_value,
)
from optiframe.schedules.clock import Clock

__all__ = [
    "KINDS",
    "UNITS",
    "Clock",
    "Function",
    "Schedule",
    "Value",
    "composite",
    "curves",
    "cycles",
    "evaluate",
    "noise",
    "nominal",
    "read_value",
]
