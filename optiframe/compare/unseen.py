"""The settings that differ between two sides although their steps agree."""

from collections.abc import Iterator

from optiframe.compare.case import Case
from optiframe.compare.settings import SLIGHT, Settings, differing, spec_of
from optiframe.dialects import differences
from optiframe.errors import listed
from optiframe.params import selects
from optiframe.rules import RULES
from optiframe.spec import Spec, optional

_CONDITIONS = {
    "on_nonfinite": "a gradient is not finite",
    "count": "a parameter has no gradient",
    "precision": "the weights have 16 bits",
    "moving_average.overwrite_on_finalize": "a fit ends",
}
_PASS_IT = "Pass your model as params, or --model to the command."


def are_alike(a: Settings, b: Settings) -> bool:
    return all(a.get(key) == b.get(key) for key in {*a, *b} - {*SLIGHT})


def require_the_model(case: Case) -> None:
    """Agreement on the built-in network says nothing of what it cannot show."""
    if not case.view.is_stand_in:
        return
    first, second = specs = [label.reading for label in case.labels]
    selecting = () if first and second and _select_alike(first, second) else specs
    for spec, (_, view) in zip(selecting, case.originals, strict=False):
        entries = [x for _, x in optional.entries(vars(spec))] if spec else []
        patterns = (
            x for e in entries if case.is_read or not e.optional for x in optional.patterns_of(e)
        )
        if idle := [x for x in patterns if not any(selects(x, info) for info in view.infos)]:
            raise ValueError(
                f"{listed(map(repr, dict.fromkeys(idle)))} matches no parameter of the built-in "
                f"network, so there can be no verdict on that part of the spec. {_PASS_IT}"
            )
    a, b = case.readings
    if a and b and a["name"] == b["name"]:
        every = differences.between(spec_of(a), spec_of(b))
        paths = (x.path for x in every if not x.harmless and type(x.wanted) in (int, str))
        if keys := [x for x in paths if x in RULES[a["name"]].__struct_fields__]:
            raise ValueError(
                f"they differ in {listed(keys)}, which the shapes of the built-in network do not "
                f"show. {_PASS_IT}"
            )


def _select_alike(a: Spec, b: Spec) -> bool:
    """Whether they select the same parameters for the same things, on any model."""
    first, second = ([*optional.entries(vars(optional.ignored(x)))] for x in (a, b))
    return [x for x in first if optional.patterns_of(x[1])] == [
        x for x in second if optional.patterns_of(x[1])
    ]


def conditions(case: Case) -> Iterator[str]:
    """For sides that agree, the events under which they may not."""
    a, b = (
        # A library's own optimizer takes any gradient, whatever its reading would do.
        x | {"on_nonfinite": "ignore"} if x and label.library and side.framework else x
        for x, label, (side, _) in zip(case.readings, case.labels, case.originals, strict=True)
    )
    keys = [key for key in _CONDITIONS if a and b and key in differing(a, b)]
    if keys:
        events = (f"{_CONDITIONS[key]} ({key})" for key in keys)
        yield f"they may part if {', or if '.join(events)}"
