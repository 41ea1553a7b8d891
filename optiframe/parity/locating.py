"""Finds the place at which two networks part, in the forward or the backward pass."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from optiframe.parity import causes
from optiframe.parity.links import Link, Links
from optiframe.parity.report import Place
from optiframe.parity.values import Match, widest

LOSS = "the loss"
_GROWTH, _MOST_NOISE = 10, 100
"""Rounding grows with depth, so a gap counts only above `_GROWTH` times those before it. A gap
above `_MOST_NOISE` times the limit always counts."""
_SLIGHT = 0.01
"""Two right ways to write a network have equal values, or values that differ by more than this."""
_DECISIVE = ("epsilon", "activation")
"""These causes are mistakes even where the loss is too coarse to show them."""


def forward(links: Links, limit: float) -> Place | None:
    """The place that makes the losses differ. None if no layers could be seen."""
    if not links.layers:
        return None
    for _, place in _partings(links, limit):
        return place
    for link in links.layers:
        if link.output_gap > limit and not _is_made_up_for(link, links, limit):
            return _place(link, links, limit)
    for whole in links.outermost:
        if whole.outputs and (gap := whole.output_gap) > limit:
            return _at_the_output(whole, links, gap)
    last = links.layers[-1].name
    text = (
        f"Every layer agrees, up to {last}, so the difference is in what the loss makes of the "
        "outputs. Look at a mean against a sum, at a variance's ddof and at broadcasting."
    )
    return Place(LOSS, text)


def unseen(links: Links, limit: float) -> tuple[Place | None, list[str]]:
    """For losses that agree: a mistake that they do not show, or else a note on what differs."""
    notes = []
    for link, place in _partings(links, limit):
        is_slight = _GROWTH * limit < place.gap < _SLIGHT
        if is_slight or _is_blind_to(link, links) or any(x.key in _DECISIVE for x in place.causes):
            return place._replace(text=f"{place.text} The loss does not show it here."), []
        notes.append(f"The losses agree, though not all values do. {place.text}")
    return None, notes[:1]


def has_parting(links: Links, limit: float) -> bool:
    return any(_partings(links, limit))


def agreements(links: Links, limit: float) -> int:
    """How many of the layers' inputs and outputs agree."""
    gaps = (gap for link in links.layers for gap in (link.input_gap, link.output_gap))
    return sum(is_near(gap, limit) for gap in gaps)


def is_near(gap: float, limit: float) -> bool:
    """Whether rounding may have made the gap, however deep in a network it is."""
    return gap <= _MOST_NOISE * limit


def _partings(links: Links, limit: float) -> Iterator[tuple[Link, Place]]:
    noise = limit
    for link in links.layers:
        if link.output_gap > noise:
            if not _is_made_up_for(link, links, noise):
                yield link, _place(link, links, noise)
            continue
        if link.input_gap <= noise:
            if found := tuple(causes.activation(link, links)):
                yield link, _between(link, links)._replace(causes=found)
            if found := tuple(causes.epsilon(link, links)):
                yield link, _within(link, links)._replace(causes=found)
        noise = min(max(noise, _GROWTH * link.output_gap), _MOST_NOISE * limit)


def _is_made_up_for(link: Link, links: Links, noise: float) -> bool:
    """Whether the next layer gets equal inputs, as when one side pads more and then crops."""
    shape = link.calls[0].outputs[0].array.shape
    for follower in links.followers(link):
        if follower.inputs and follower.input_gap <= noise < link.output_gap / _GROWTH:
            taken = follower.calls[0].inputs[0].array
            has_its_channels = taken.shape[1:2] == shape[1:2] or taken.shape[-1:] == shape[-1:]
            if has_its_channels and taken.any():
                return True
    return False


def _is_blind_to(link: Link, links: Links) -> bool:
    """Whether the loss has no gradient for this layer, which is not frozen."""
    view, held = links.first.view, link.calls[0].layer.params
    gradients = zip(view.infos, view.split(links.first.gradient), strict=True)
    own = [x for info, x in gradients if info.name in held and info.name not in view.untrained]
    return bool(own) and not any(x.any() for x in own)


def _place(link: Link, links: Links, noise: float) -> Place:
    """The place, in or before a layer, that makes its outputs differ."""
    found = tuple(causes.before(link, links))
    is_before = link.input_gap > noise or link.output_gap < _GROWTH * link.input_gap
    lacks_inputs = math.isinf(link.input_gap) and not all(call.inputs for call in link.calls)
    if not (is_before or found) or lacks_inputs:
        return _within(link, links)
    return _between(link, links)._replace(causes=found)


def _named(link: Link, links: Links) -> str:
    name = link.calls[1].layer.name
    return link.name if name in ("", link.name) else f"{link.name} ({name} in {links.labels[1]})"


def _apart(gap: float, found: Sequence[Match], shapes: Sequence[Sequence[tuple[int, ...]]]) -> str:
    if found:
        return f"differ by {gap:.1e}"
    return "have the shapes " + " and ".join(str(x[0]) if x else "of none" for x in shapes)


def _within(link: Link, links: Links) -> Place:
    shapes = [[x.array.shape for x in call.outputs] for call in link.calls]
    apart = _apart(link.output_gap, link.outputs, shapes)
    text = f"The inputs of {_named(link, links)} agree, and its outputs {apart}."
    if not (found := tuple(causes.within(link, links))):
        text = " ".join([text, *causes.untested(link, links)])
    return Place(link.name, text, found, link.output_gap)


def _between(link: Link, links: Links) -> Place:
    shapes = [[x.array.shape for x in call.inputs] for call in link.calls]
    text = f"inputs of {_named(link, links)} {_apart(link.input_gap, link.inputs, shapes)}."
    if link.source is None:
        return Place(f"between the batch and {link.name}", f"The {text}", (), link.input_gap)
    text = f"The outputs of {_named(link.source, links)} agree, and the {text}"
    return Place(f"between {link.source.name} and {link.name}", text, (), link.input_gap)


def _at_the_output(whole: Link, links: Links, gap: float) -> Place:
    start, size = whole.positions[0], max(whole.outputs, key=lambda x: x.gap).first.array.size
    inside = [x for x in links.layers if start < x.positions[0] <= start + whole.calls[0].inner]
    ends = [x for x in inside if not set(links.followers(x)) & set(inside)]
    ends = [x for x in ends if x.calls[0].outputs[0].array.size == size] or ends
    last = next((x for x in ends if causes.after(x, whole, links)), ends[-1])
    text = (
        f"Every layer agrees, and the outputs of {whole.name} differ by {gap:.1e}. If the two "
        "losses are meant to make up for that, look at them."
    )
    found = tuple(causes.after(last, whole, links))
    return Place(f"between {last.name} and the output", text, found, gap)


def backward(links: Links, gaps: np.ndarray, limit: float) -> Place | None:
    """The first place, from the loss backwards, at which the gradients differ.

    `gaps` has the gap of each of the first network's parameters.
    """
    if not links.layers:
        return None
    view, noise = links.first.view, limit / _GROWTH
    wrong = {info.name for info, gap in zip(view.infos, gaps, strict=True) if gap > limit}
    for link in reversed(links.layers):
        name = _named(link, links)
        if (gap := _gradient_gap(link.outputs, noise)) > noise:
            text = f"The gradients of the outputs of {name} differ by {gap:.1e}"
            if not (followers := links.followers(link)):
                return Place(LOSS, f"{text}, as they come from the loss.", (), gap)
            text += f", and those of the inputs of {_named(followers[0], links)} agree."
            return Place(f"between {link.name} and {followers[0].name}", text, (), gap)
        if own := [x for x in link.calls[0].layer.params if x in wrong]:
            if not _is_called_earlier(link, links):
                text = f"The gradients that reach {name} agree, and those of {own[0]} do not."
                return Place(link.name, text)
        elif (gap := _gradient_gap(link.inputs, noise)) > noise:
            text = f"The gradients that reach {name} agree, and those that it passes on differ by"
            return Place(link.name, f"{text} {gap:.1e}.", (), gap)
    tensor = view.infos[int(gaps.argmax())].name
    return Place(tensor, f"The gradients of every layer agree, and {tensor} is in none of them.")


def _gradient_gap(found: Sequence[Match], noise: float) -> float:
    """The gap between the gradients of values that agree. JAX gives a constant no gradient."""
    if widest(found) > noise:
        return 0.0
    return max((match.gradient_gap or 0.0 for match in found), default=0.0)


def _is_called_earlier(link: Link, links: Links) -> bool:
    """Whether an earlier call shares the parameters, and may be what makes their gradient wrong."""
    held = set(link.calls[0].layer.params)
    earlier = links.layers[: links.layers.index(link)]
    return any(held & set(other.calls[0].layer.params) for other in earlier)
