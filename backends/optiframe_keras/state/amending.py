"""Amends a spec with what users tell Keras through a method or a variable's attribute."""

from collections.abc import Sequence

from msgspec.structs import replace

from optiframe.dialects.outgoing import changed
from optiframe.spec import Spec
from optiframe.spec.groups import Group
from optiframe.stages.decay import WeightDecay
from optiframe.stages.mask import selecting


def sparing(spec: Spec, names: Sequence[str]) -> Spec:
    """The spec with these parameters added to the exclusions of every weight decay."""

    def spared(decay: WeightDecay | None) -> WeightDecay | None:
        return decay and replace(decay, exclude=(*decay.exclude, *selecting(names)))

    groups = tuple(replace(x, weight_decay=spared(x.weight_decay)) for x in spec.groups)
    return changed(spec, weight_decay=spared(spec.weight_decay), groups=groups) if names else spec


def freezing(spec: Spec, names: Sequence[str]) -> Spec:
    """The spec with a last group that freezes `names`. A loaded spec may have it already."""
    if not names:
        return spec
    group = Group(match=selecting(names), frozen=True)
    return changed(
        spec, groups=(*(x for x in spec.groups if replace(x, optional=False) != group), group)
    )
