"""Compares how two batch norms update their running statistics."""

import math
from collections.abc import Mapping

import numpy as np

from optiframe.backend.observing import Call
from optiframe.parity import causes, values
from optiframe.parity.links import Link, Links
from optiframe.parity.report import Cause, Place

_LEAST = 1e-5
"""The least limit, since some layers round their momentum to float32."""
_ROUNDINGS = 4
_KEYS = ("mean", "var")


def compare(links: Links, limit: float) -> tuple[Place | None, list[str]]:
    """The first layer whose statistics part, and notes on what no port could mend."""
    notes: dict[str, str] = {}
    for link in links.layers:
        if _has_both(link) and (place := _of_layer(link, links, max(limit, _LEAST), notes)):
            return place, []
    for link in filter(_has_both, links.layers):
        if place := _of_repeats(link, links):
            return place, []
    return None, list(notes.values())


def left_out(links: Links, is_known_to_have: bool) -> list[str]:
    """The layers whose statistics `compare` cannot see on both sides."""
    found = ["the network"] if is_known_to_have and not links.first.calls else []
    for at, side in enumerate((links.first, links.port)):
        seen = {link.calls[at].layer.name for link in links.layers if _has_both(link)}
        found = found or [x.layer.name for x in side.calls if _has(x) and x.layer.name not in seen]
    for side in (links.first, links.port):
        # A layer may keep them under names of its own, as a normalizer of observations does.
        watched = {x.tobytes() for call in side.calls for x in call.after.values()}
        found = found or [name for name, x in side.moved.items() if x.tobytes() not in watched]
    return list(dict.fromkeys(found))


def _has(call: Call) -> bool:
    return all(key in call.before and key in call.after for key in _KEYS)


def _has_both(link: Link) -> bool:
    return all(map(_has, link.calls))


def _of_layer(link: Link, links: Links, limit: float, notes: dict[str, str]) -> Place | None:
    first, port = link.calls
    starts, ends = [_joined(x.before) for x in link.calls], [_joined(x.after) for x in link.calls]
    if starts[0].shape != starts[1].shape:
        return None
    if link.input_order is not None:
        back = np.argsort(link.input_order)
        starts[1], ends[1] = starts[1][..., back], ends[1][..., back]
    momentum = _momentum(link, links)
    if all(map(np.array_equal, starts, ends)):
        if momentum:
            notes.setdefault(
                "idle",
                f"The loss does not train the running statistics of {link.name}. In training they "
                f"would part, since its momentum is {momentum.difference}.",
            )
        return None
    size, start_alike = _gap(starts[0], *ends), np.array_equal(starts[0], starts[1])
    if start_alike and size <= limit:
        return None
    a, b = (_correction(call, limit) for call in (first, port))
    if a is not None and b is not None:
        if momentum is None:
            if a != b:
                notes.setdefault("unbiased", _unbiased(link, links, a, b))
            return None
        decays = [call.layer.settings["decay"] for call in link.calls]
        size = abs(decays[0] - decays[1]) / (1 - min(decays))
        if size <= limit:
            return None
    elif not start_alike:
        notes.setdefault(
            "start", f"The running statistics of {link.name} start apart, so they are not compared."
        )
        return None
    found = (momentum,) if momentum and a is not None and b is not None else ()
    text = f"{link.name} updates its running statistics in ways that differ by {size:.1e}."
    return Place(link.name, text, found, size)


def _of_repeats(link: Link, links: Links) -> Place | None:
    """The place, if one side updates a layer's statistics more often in a step."""
    counts = []
    for side, own in zip((links.first, links.port), link.calls, strict=True):
        calls = (x for x in side.calls if x.layer == own.layer and _has(x))
        moves = ((_joined(x.before).tobytes(), _joined(x.after).tobytes()) for x in calls)
        counts.append(len({before for before, after in moves if before != after}))
    if counts[0] == counts[1]:
        return None
    fix = (
        "Call the port in training mode as often as the first network. In linen, pass each call "
        "the statistics that the one before it returned."
    )
    text = f"{link.name} does not update its running statistics equally often in one step."
    return Place(link.name, text, (causes.differing("updates", counts, links.labels, fix),), 1.0)


def _joined(statistics: Mapping[str, np.ndarray]) -> np.ndarray:
    return np.stack([statistics[key].ravel() for key in _KEYS])


def _gap(start: np.ndarray, first: np.ndarray, second: np.ndarray) -> float:
    """The distance of `first` and `second`, over the larger of their moves from `start`."""
    distance = float(np.linalg.norm(first.astype(float) - second))
    if distance <= _ROUNDINGS * np.finfo(start.dtype).eps * np.linalg.norm(first):
        return 0.0
    gap = distance / max(float(np.linalg.norm(x - start)) for x in (first, second))
    return gap if math.isfinite(gap) else math.inf


def _correction(call: Call, limit: float) -> float | None:
    """The factor on the batch's variance, 1 or n / (n - 1), that gives the new statistics."""
    decay, start, end = call.layer.settings.get("decay"), _joined(call.before), _joined(call.after)
    if decay is None or not call.inputs:
        return None
    gaps: dict[float, float] = {}
    for axis in values.channel_axes(call.inputs[0].array, start.shape[1]):
        mean, variance, count = values.batch_moments(call.inputs[0].array, axis)
        for factor in (1.0, count / max(count - 1, 1)):
            of_batch = np.stack([mean, factor * variance])
            expected = decay * start.astype(float) + (1 - decay) * of_batch
            gaps[factor] = min(gaps.get(factor, math.inf), _gap(start, end, expected))
    best = min(gaps, key=gaps.__getitem__, default=None)
    return best if best and gaps[best] <= min(limit, 1e-3) else None


def _momentum(link: Link, links: Links) -> Cause | None:
    a, b = (call.layer.settings for call in link.calls)
    if "decay" not in a or "decay" not in b or math.isclose(a["decay"], b["decay"], abs_tol=1e-7):
        return None
    keeps_old = [x["decay"] == x["momentum"] for x in (a, b)]
    needed = a["decay"] if keeps_old[1] else 1 - a["decay"]
    fix = f"Give {link.calls[1].layer.name} a momentum of {needed:g}."
    if keeps_old[0] != keeps_old[1]:
        fix += " torch's momentum is 1 minus that of Keras and flax."
    return causes.differing("momentum", (a["momentum"], b["momentum"]), links.labels, fix)


def _unbiased(link: Link, links: Links, first: float, second: float) -> str:
    unbiased, biased = links.labels if first > second else reversed(links.labels)
    return (
        f"Batch norm keeps the unbiased variance in {unbiased}, and the biased one in {biased}. "
        f"No setting changes that. In {link.name} it is a factor of {max(first, second):.4g} on "
        "this batch."
    )
