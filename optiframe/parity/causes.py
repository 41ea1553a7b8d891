"""The well-known reasons why two layers differ. Each is tested on the values before it is named."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from optiframe.backend.observing import Call
from optiframe.checkpoint.names import split_leaf
from optiframe.parity import values
from optiframe.parity.links import Link, Links
from optiframe.parity.network import Evaluation
from optiframe.parity.report import Cause
from optiframe.parity.values import GELU, GELU_BY_TANH, NO_ACTIVATION, REPRODUCED, Norm, Window, gap

_SHIFTS = ("bias", "beta", "offset")
_FIRST, _LAST = "channels first", "channels last"
_ALIKE_EVERYWHERE = ("epsilon", "groups", "heads", "rate")
"""The settings that every framework writes in the same way."""


def differing(key: str, pair: Sequence[Any], labels: Sequence[str], fix: str) -> Cause:
    a, b = (f"{x:g}" if isinstance(x, float) else x for x in pair)
    return Cause(key, pair[0], pair[1], f"{a} in {labels[0]}, and {b} in {labels[1]}", fix)


def within(link: Link, links: Links) -> list[Cause]:
    """The causes inside a layer whose inputs agree."""
    if not all(call.inputs for call in link.calls):
        return []
    return [*epsilon(link, links), *_mode(link, links), *_window(link, links), *_fold(link, links)]


def before(link: Link, links: Links) -> list[Cause]:
    """The causes on the way into a layer whose inputs differ."""
    if not all(call.inputs for call in link.calls):
        return []
    tests = activation, _flatten, _fold, _dropout
    return [cause for test in tests for cause in test(link, links)]


def after(last: Link, whole: Link, links: Links) -> list[Cause]:
    """The causes between a last layer and the output of the network `whole`."""
    found = []
    for layer, network in zip(last.calls, whole.calls, strict=True):
        fits = (values.activations(layer.outputs[0].array, x.array) for x in network.outputs)
        found.append(next(filter(None, fits), []))
    return list(_activations(found, links))


def untested(link: Link, links: Links) -> list[str]:
    """The settings that differ, for a layer that no formula here reproduces."""
    a, b = (call.layer.settings for call in link.calls)
    keys = [key for key in _ALIKE_EVERYWHERE if key in a and key in b and a[key] != b[key]]
    pairs = [differing(key, (a[key], b[key]), links.labels, "") for key in keys]
    return [f"Its {x.key} is {x.difference}." for x in pairs]


def epsilon(link: Link, links: Links) -> Iterator[Cause]:
    a, b = pair = [call.layer.settings.get("epsilon") for call in link.calls]
    if not (isinstance(a, (int, float)) and isinstance(b, (int, float))):
        return
    if math.isclose(a, b, rel_tol=1e-6) or not all(call.inputs for call in link.calls):
        return
    for side, call, own in zip((links.first, links.port), link.calls, (a, b), strict=True):
        held = {split_leaf(x.name)[1] in _SHIFTS: value for x, value in side.params_of(call)}
        norm = Norm(held.get(False), held.get(True), call.layer.settings.get("groups"), call.before)
        if norm.distance(call.inputs[0].array, call.outputs[0].array, own) > REPRODUCED:
            return
    yield differing("epsilon", pair, links.labels, f"Give {_in_port(link)} an epsilon of {a:g}.")


def activation(link: Link, links: Links) -> Iterator[Cause]:
    if link.source is None:
        return
    found = []
    for at, side in enumerate((links.first, links.port)):
        source = link.source.calls[at]
        fits = values.activations_between(source, link.calls[at])
        following = side.calls[link.source.positions[at] + source.inner + 1 :][:1]
        found.append(fits or (_as_a_layer(source, following[0]) if following else []))
    yield from _activations(found, links)


def _as_a_layer(source: Call, following: Call) -> list[str]:
    """An activation that is a layer of its own shows even if a function follows it."""
    if following.layer.params or NO_ACTIVATION not in values.activations_between(source, following):
        return []
    fits = values.activations(following.inputs[0].array, following.outputs[0].array)
    return [name for name in fits if name != NO_ACTIVATION]


def _activations(found: Sequence[list[str]], links: Links) -> Iterator[Cause]:
    a, b = found
    if not (a and b) or set(a) & set(b):
        return
    fix = f"Use {a[0]} in the port."
    if a[0] == NO_ACTIVATION:
        fix = "Leave it out of the port."
    elif {a[0], b[0]} == {GELU, GELU_BY_TANH}:
        fix += " JAX and flax approximate unless they are given approximate=False."
    yield differing("activation", (a[0], b[0]), links.labels, fix)


def _in_port(link: Link) -> str:
    return link.calls[1].layer.name or "the port"


def _mode(link: Link, links: Links) -> Iterator[Cause]:
    if not all(call.before for call in link.calls):
        return
    trains = [
        any(not np.array_equal(x, call.after.get(key, x)) for key, x in call.before.items())
        for call in link.calls
    ]
    first, port = (call.before for call in link.calls)
    if trains[0] != trains[1]:
        modes = ["training" if x else "inference" for x in trains]
        yield differing("mode", modes, links.labels, f"Call the port in {modes[0]} mode.")
    elif not trains[0] and any(
        key in port and (x.shape != port[key].shape or gap(x, port[key]) > REPRODUCED)
        for key, x in first.items()
    ):
        fix = "Pass the whole network, or all of flax's variables, so that they can be copied."
        yield Cause("statistics", None, None, "they start from other running statistics", fix)


def _window(link: Link, links: Links) -> Iterator[Cause]:
    a, b = map(_tested_window, (links.first, links.port), link.calls)
    if a is None or b is None:
        return
    keys = ["size", "stride", "dilation", "padding"]
    if np.any(a.padding) and np.any(b.padding):
        keys += ["padding_mode", "counts_padding"]
    for key in keys:
        if (pair := (getattr(a, key), getattr(b, key)))[0] != pair[1]:
            fix = f"Give {_in_port(link)} the {key} {pair[0]}."
            if key == "padding":
                fix = (
                    f"Pad the input of {_in_port(link)} by {pair[0]}, before and after each axis, "
                    "and by nothing more."
                )
            yield differing(key, pair, links.labels, fix)


def _tested_window(side: Evaluation, call: Call) -> Window | None:
    """The layer's window, if that reproduces its output for the first example."""
    settings, x, y = call.layer.settings, call.inputs[0].array, call.outputs[0].array
    if "window" not in settings or x.ndim < 3 or x.ndim != y.ndim:
        return None
    axis = 0 if settings.get("channels_first") else -1
    x, y = (np.moveaxis(each[0].astype(float), axis, 0) for each in (x, y))
    held = {info.role: value for info, value in side.params_of(call)}
    try:
        window = Window.of(settings, x.shape[1:])
        if "kernel" in held:
            results = [window.convolved(x, held["kernel"], held.get("bias", np.zeros(1)))]
        else:
            results = window.pooled(x)
    except (KeyError, ValueError, ZeroDivisionError):  # It is another kind, as a transposed one is.
        return None
    return window if any(r.shape == y.shape and gap(r, y) <= REPRODUCED for r in results) else None


def _flatten(link: Link, links: Links) -> Iterator[Cause]:
    """The port has the first network's inputs, but in another order than its weights expect."""
    x, y = (call.inputs[0].array for call in link.calls)
    if x.shape != y.shape or x.ndim < 2 or link.source is None:
        return
    name = _in_port(link)
    if link.input_order is not None and gap(x, y) <= REPRODUCED:
        difference = "both networks flatten in the same order, but flatten reorders the weights"
        yield Cause("flatten", None, None, difference, f"Leave {name} out of flatten.")
        return
    for shape, is_first in _maps(link, links, x.shape[-1]):
        axes = _turn(len(shape), is_first)
        turned = x.reshape(-1, *shape).transpose(0, *(axis + 1 for axis in axes))
        if gap(turned.reshape(y.shape), y) <= REPRODUCED and gap(x, y) > REPRODUCED:
            yield _order(name, shape, is_first, links, "before it is flattened")
            return


def _maps(link: Link, links: Links, size: int) -> Iterator[tuple[tuple[int, ...], bool]]:
    """The shapes that the first network may have flattened, and whether the channels are first."""
    for call in reversed(links.first.calls[: link.positions[0]]):
        shape = call.outputs[0].array.shape[1:]
        if len(shape) > 1:
            if math.prod(shape) == size:
                yield from ((shape, True), (shape, False))
            if size % shape[0] == 0:  # A function that no layer shows may have pooled it.
                yield (shape[0], size // shape[0]), True
            if size % shape[-1] == 0:
                yield (size // shape[-1], shape[-1]), False


def _fold(link: Link, links: Links) -> Iterator[Cause]:
    """Both networks reshape a dense layer's outputs into a map, each with its own axes."""
    x, y = (call.inputs[0].array for call in link.calls)
    are_first = [bool(call.layer.settings.get("channels_first")) for call in link.calls]
    if are_first[0] == are_first[1] or link.source is None or x.size != y.size or x.ndim < 3:
        return
    is_flat = link.source.calls[0].outputs[0].array.shape[1:] == (x[0].size,)
    turned = np.moveaxis(x, 1, -1) if are_first[0] else np.moveaxis(x, -1, 1)
    if is_flat and gap(x.ravel(), y.ravel()) <= REPRODUCED < gap(turned.ravel(), y.ravel()):
        yield _order(_in_port(link.source), x.shape[1:], are_first[0], links, "after it is made")


def _turn(rank: int, is_first: bool) -> tuple[int, ...]:
    return (*range(1, rank), 0) if is_first else (rank - 1, *range(rank - 1))


def _order(name: str, shape: tuple[int, ...], is_first: bool, links: Links, when: str) -> Cause:
    entry = {**(links.pairing.names.flatten or {}), name: (shape, _turn(len(shape), is_first))}
    fix = f"Pass flatten={entry} to reorder the weights, or transpose the port's map {when}."
    return differing("flatten", (_FIRST, _LAST) if is_first else (_LAST, _FIRST), links.labels, fix)


def _dropout(link: Link, links: Links) -> Iterator[Cause]:
    rates = []
    for at, side in enumerate((links.first, links.port)):
        start = link.source.positions[at] + 1 if link.source else 0
        active = [
            call.layer.settings["rate"]
            for call in side.calls[start : link.positions[at]]
            if call.layer.settings.get("rate") and call.inputs and not call.inner
            if not np.array_equal(call.inputs[0].array, call.outputs[0].array)
        ]
        rates.append(float(active[0]) if active else 0.0)
    if any(rates):
        fix = "Switch dropout off for the check, since each network draws its own masks."
        yield differing("dropout", rates, links.labels, fix)
