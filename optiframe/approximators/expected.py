"""The inputs that a model was made for, and the checks of a call's inputs against them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from optiframe.approximators import nesting
from optiframe.approximators.inputs import Inputs
from optiframe.errors import is_count
from optiframe.networks.adapter import Example

SampleShape = tuple[int | None, ...]
InputShapes = tuple[SampleShape, ...]
"""One sample's shape for each array of the example, in the order of `nesting.flatten`."""


def read_input_shape(value: Any) -> tuple[InputShapes, Example]:
    """The shapes that `input_shape` states, and an example of zeros that has them."""
    several = isinstance(value, (list, tuple)) and not _is_shape(value)
    stated: dict[nesting.Path, tuple[SampleShape, Any]] = {}
    for position, item in enumerate(value if several else [value]):
        if not _state(item, (position,), stated):
            raise ValueError(
                f"input_shape: got {value!r}, expected one sample's shape, such as (17,), a dict "
                "of them or a Gymnasium Dict space, or a list of those for several inputs"
            )
    zeros = [np.zeros([1] + [n or 1 for n in shape], dtype) for shape, dtype in stated.values()]
    return tuple(shape for shape, _ in stated.values()), nesting.arguments(list(stated), zeros)


def _is_shape(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and all(n is None or is_count(n) for n in value)


def _state(item: Any, path: nesting.Path, stated: dict[nesting.Path, Any]) -> bool:
    """Add each shape in `item` to `stated`, with its dtype. Return whether `item` is valid."""
    dtype = np.dtype(np.float32)
    if hasattr(item, "sample") and getattr(item, "shape", None) is not None:  # It is a space.
        if np.dtype(item.dtype).kind != "f":
            dtype = item.dtype
        item = item.shape
    if _is_shape(item):
        stated[path] = tuple(n if n is None else int(n) for n in item), dtype
        return True
    children: Sequence[tuple[int | str, Any]] = []
    if isinstance(item, Mapping):
        children = nesting.sorted_items(item, "input_shape")
    elif isinstance(item, Sequence) and not isinstance(item, str) and len(path) > 1:
        children = list(enumerate(item))
    return bool(children) and all(_state(child, (*path, key), stated) for key, child in children)


def check_keys(inputs: Inputs, example: Example) -> None:
    known = nesting.flatten(example)
    if inputs.arrays.keys() == known.keys():
        return
    if problem := nesting.difference(inputs.arrays, known):
        raise ValueError(f"the inputs have other keys than the model was made for: {problem}")


def check_shapes(
    inputs: Inputs, example: Example, stated: InputShapes | None, members: int | None
) -> None:
    """Check a batch against `input_shape`, or else only its ranks against the example.

    Only the inputs that are given count, since a network's later ones may be optional.
    """
    given = inputs.shapes
    for number, (path, known) in enumerate(nesting.flatten(example).items()):
        if not given.get(path):  # A scalar has an error of its own.
            continue
        sample, shape = given[path][1:], known.shape[1:] if stated is None else stated[number]
        if len(sample) != len(shape):
            remedy = _remedy(inputs.own, members, len(sample) > len(shape))
        elif stated and any(
            a != b and None not in (a, b) for a, b in zip(sample, shape, strict=True)
        ):
            remedy = ""
        else:
            continue
        source = "the model was made for samples like" if stated is None else "input_shape says"
        raise ValueError(
            f"{nesting.name(path)} has samples shaped {sample}, but {source} {shape}{remedy}"
        )


def _remedy(own: bool, members: int | None, has_more_axes: bool) -> str:
    if own:
        return ". With own_inputs=True, shape it as (members, rows, *sample)."
    if members and has_more_axes:
        return (
            ". If its first axis is the members', pass own_inputs=True. Otherwise shape it as "
            "(rows, *sample)."
        )
    return ". Shape it as (rows, *sample)."


def is_like(inputs: Inputs, example: Example) -> bool:
    """Whether a batch's samples have exactly the example's shapes."""
    pairs = zip(inputs.shapes.values(), nesting.flatten(example).values(), strict=False)
    return all(shape[1:] == known.shape[1:] for shape, known in pairs)


def is_one_sample(inputs: Inputs, example: Example | None) -> bool:
    """Whether the inputs lack the axis of rows. The first argument decides."""
    shapes = {path: shape for path, shape in inputs.shapes.items() if path[0] == 0}
    if example is not None:
        known = nesting.flatten(example[:1])
        votes = [len(x) < known[path].ndim for path, x in shapes.items() if path in known]
        return 2 * sum(votes) > len(votes)  # If they disagree, the error names the odd one.
    # No shape is known yet: a vector of floats is one sample, and one of indices a batch.
    if () in shapes.values():
        return True
    vectors = [path for path, shape in shapes.items() if len(shape) == 1]
    if not any("float" in str(inputs.arrays[path].dtype) for path in vectors):
        return False
    # Beside matrices of its own length, a vector has a number for each of their rows.
    return len(vectors) == len(shapes) or len({shape[0] for shape in shapes.values()}) > 1
