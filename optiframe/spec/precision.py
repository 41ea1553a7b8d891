"""How parameters of 16 bits are stored."""

from collections.abc import Mapping
from typing import Any, Literal

from optiframe.base.fields import Options, invalid, read_options


class Precision(Options, frozen=True, kw_only=True):
    """For bfloat16 and float16 parameters: keep what rounding drops, or round to nearest."""

    weights: Literal["compensated", "nearest"] = "compensated"


def read_precision(data: Any) -> Precision:
    if not isinstance(data, Mapping | None):
        raise invalid("precision", data, "a dict such as {'weights': 'nearest'}")
    return read_options(Precision, data or {}, "precision")
