"""The parameters that Keras's and optax's Muon leave to Adam, at a rate and decay of their own."""

from collections.abc import Mapping, Sequence
from typing import Any

from optiframe.base.fields import NonNegative, read
from optiframe.dialects import curves
from optiframe.dialects.table import Data
from optiframe.schedules import nominal
from optiframe.spec import Spec
from optiframe.spec.groups import Group

NO_MATRICES = ("rank:<2", "rank:>2")
EMBEDDINGS = ("embedding", "re:(?i)embedding")
"""What `orthogonalize: hidden_matrices` leaves to Adam besides."""


def read_group(
    given: Data, native: Data, match: Sequence[str], decay_factor: float = 1.0, **rate: Any
) -> None:
    """Add a group for Adam's parameters, if they have a `rate` or another decay than the matrices.

    A decay that is written as a spec's block or as a schedule holds for both parts.
    """
    group = dict(rate)
    if not isinstance(decay := given["weight_decay"], Mapping):
        key = "adam_weight_decay"
        second = read(given[key] or 0.0, NonNegative, key) * decay_factor
        if second != read(decay or 0.0, float, "weight_decay"):
            group["weight_decay"] = {"value": second, "mode": "decoupled"}
    if group:
        native.setdefault("groups", []).append({"match": match, "optional": True, **group})


def group_of(spec: Spec) -> Group | None:
    """The group that `read_group` would have made."""
    return next((group for group in spec.groups if group.match[:2] == NO_MATRICES), None)


def adam_decay(spec: Spec) -> float:
    """The decoupled decay of the parameters that Adam gets."""
    if (group := group_of(spec)) and group.weight_decay:
        return nominal(group.weight_decay.value)
    return nominal(curves.decay_as(spec, "decoupled"))
