"""The two keys of ours in each param group, and what they say about a state dict.

Live groups have the keys too, since a flattened state dict is read back by the live groups' keys.
"""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from optiframe.base import versions
from optiframe.errors import CheckpointError
from optiframe.spec import Spec

STAMP = "optiframe"
"""The key whose value names the state's format and the rule."""
WRITTEN = "optiframe_settings"
"""The first saved group's key for JSON: `Notes`, and written settings that have no group key."""


@dataclasses.dataclass
class Notes:
    others: Sequence[str] = ()
    """The entries' keys that are neither slots nor counts, such as a wrapper's own."""
    has_foreach: bool = False
    """Whether we saved `foreach`. If not, that key shows that a stock optimizer loaded it."""
    has_stored_factors: bool = False
    """Whether Adafactor's factors are laid out as torch's are."""
    skips_in_a_row: Any = 0
    """The one counter that the entries do not show."""
    is_pinned: bool = False
    """Whether the state depends on pinned roles."""
    codes: int | None = None
    """How many 8-bit codes the entries held, if the spec has any and all entries were at hand."""

    @classmethod
    def of(cls, group: Mapping[str, Any]) -> "Notes":
        try:
            return cls(**json.loads(group.get(WRITTEN) or "{}").get("notes", {}))
        except (AttributeError, TypeError, ValueError) as error:
            raise CheckpointError(f"the saved param groups are damaged: {error}") from error


def live_keys(spec: Spec) -> dict[str, Any]:
    return {STAMP: f"{versions.STATE_FORMAT}/{spec.name}", WRITTEN: None}


def checked_version(group: Mapping[str, Any], spec: Spec) -> int:
    if group.get(STAMP) is None:
        raise CheckpointError(f"a saved param group has lost its key {STAMP!r}")
    version, _, name = str(group[STAMP]).partition("/")
    number = versions.readable(version, versions.STATE_FORMAT, "the state dict")
    if name != spec.name:
        raise CheckpointError(f"the state dict was saved with the rule {name}, not {spec.name}")
    return number


def count_codes(entries: Iterable[Mapping[str, Any] | None]) -> int:
    arrays = (x for entry in entries if entry for x in entry.values())
    return sum(x.numel() for x in arrays if getattr(x, "dtype", None) is torch.int8)
