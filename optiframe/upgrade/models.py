"""Upgrades the approximators that earlier releases pickled.

A Decision Transformer of format 1 needs no code here. Its config only lacks the fields for dicts
and images, and `transformer.config` gives those defaults.
"""

from collections.abc import Mapping
from typing import Any


def approximator_attributes(pickled: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes of a pickled `Approximator` or `Ensemble`, as `__getstate__` gives them."""
    # The first release did not record which parameters the user had frozen.
    attributes = {"_frozen": None, **pickled}
    if "_bootstrap" in attributes:
        attributes["bootstrap"] = attributes.pop("_bootstrap")
    return attributes
