"""An observation is one array, a tuple of them or a dict of them: its form, and its parts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Observations = np.ndarray | tuple[np.ndarray, ...] | dict[str, np.ndarray]
Form = bool | tuple[str, ...]
"""A dict's keys in sorted order, or else whether it is a tuple."""


def form_of(observations: Any) -> Form:
    if isinstance(observations, Mapping):
        return tuple(_by_key(observations))
    return isinstance(observations, tuple)


def parts_of(observations: Any) -> tuple[Any, ...]:
    if isinstance(observations, Mapping):
        return tuple(_by_key(observations).values())
    return observations if isinstance(observations, tuple) else (observations,)


def parts_in(form: Form, observations: Any, what: str) -> tuple[Any, ...]:
    """Of what must be a dict with these keys, or else no dict."""
    keys, found = (list(x) if isinstance(x, tuple) else None for x in (form, form_of(observations)))
    if keys != found:
        got, expected = (f"the keys {x}" if x is not None else "no dict" for x in (found, keys))
        raise ValueError(f"{what}: got {got}, but the data has {expected}")
    return parts_of(observations)


def joined(parts: Sequence[Any], form: Form) -> Any:
    if isinstance(form, tuple):
        return dict(zip(form, parts, strict=True))
    return tuple(parts) if form else parts[0]


def _by_key(observations: Mapping[Any, Any], path: str = "") -> dict[str, Any]:
    """The keys of nested dicts are joined by `/`."""
    flat: dict[str, Any] = {}
    for key, part in observations.items():
        name = f"{path}{key}"
        flat |= _by_key(part, f"{name}/") if isinstance(part, Mapping) else {name: part}
    return dict(sorted(flat.items()))
