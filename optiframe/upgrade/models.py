"""Upgrades the approximators that earlier releases pickled.

A Decision Transformer of format 1 needs no code here. Its config only lacks the fields for dicts
and images, and `transformer.config` gives those defaults.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from optiframe.params import ParamInfo


def approximator_attributes(pickled: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes of a pickled `Approximator` or `Ensemble`, as `__getstate__` gives them."""
    # The first release did not record which parameters the user had frozen.
    attributes = {"_frozen": None, **pickled}
    if "_bootstrap" in attributes:
        attributes["bootstrap"] = attributes.pop("_bootstrap")
    return attributes


def approximator_params(
    saved: Mapping[str, Any], infos: Sequence[ParamInfo], lead: tuple[int, ...]
) -> dict[str, Any]:
    """The saved weights' entries. The first release's told only the role, and if it was bare."""
    axes, entries = {info.name: info.axes for info in infos}, dict(saved)
    for name, entry in saved.items():
        if "bare" in entry:
            shape = entry["value"].shape[len(lead) :]
            known = list(axes.get(name, range(len(shape))))
            entries[name] = entry | {"shape": shape, "axes": None if entry["bare"] else known}
    return entries
