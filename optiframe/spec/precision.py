"""How parameters of 16 bits, and the state, are stored."""

from collections.abc import Mapping
from typing import Any, Literal

from optiframe.base.fields import Options, invalid, read_options

StatePrecision = Literal["float32", "bfloat16", "8bit"]


class Precision(Options, frozen=True, kw_only=True):
    """`weights` keeps what rounding drops from 16-bit parameters, or rounds to nearest. `state`
    makes the slots that allow it compact."""

    weights: Literal["compensated", "nearest"] = "compensated"
    state: StatePrecision = "float32"

    def to_data(self) -> dict[str, Any]:
        """Leave out the default `state`. Saved runs hold hashes of this data, made without it."""
        data = super().to_data()
        if self.state == "float32":
            del data["state"]
        return data


class GroupPrecision(Options, frozen=True, kw_only=True):
    """How the slots of a group's parameters are stored."""

    state: StatePrecision


def states_in(spec: Any) -> set[str]:
    """Each `precision.state` of a spec and its groups."""
    return {x.state for x in (spec.precision, *(group.precision for group in spec.groups)) if x}


def read_precision(data: Any) -> Precision:
    if not isinstance(data, Mapping | None):
        raise invalid(
            "precision", data, "a dict such as {'state': '8bit'} or {'weights': 'nearest'}"
        )
    return read_options(Precision, data or {}, "precision")


def read_group_precision(data: Any, path: str) -> GroupPrecision | None:
    if not isinstance(data, Mapping | None):
        raise invalid(path, data, "a dict such as {'state': '8bit'}")
    return read_options(GroupPrecision, data, path) if data else None
