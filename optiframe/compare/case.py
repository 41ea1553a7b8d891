"""The two sides on their model: what is known of each, and what their steps cannot show."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from optiframe import backend
from optiframe.backend.comparing import FLOAT64
from optiframe.base import trees
from optiframe.checkpoint.flattening import Alike
from optiframe.checkpoint.names import Checked, Names, read_names, respelled
from optiframe.compare.following import Follower, least_move
from optiframe.compare.horizon import Course, paces, planned
from optiframe.compare.settings import (
    SLIGHT,
    Settings,
    differing,
    flat,
    in_terms_of,
    spec_of,
    state_precisions,
)
from optiframe.compare.sides import Label, Side
from optiframe.compare.trial import Bench, Runner, Trial, simulated
from optiframe.compare.views import View
from optiframe.dialects import differences
from optiframe.errors import CheckpointError, SpecError, listed
from optiframe.params import selects
from optiframe.rules import RULES
from optiframe.spec import Spec, optional

_CONFIRMING_STEPS = 13
SMALL = 5000
"""A model with more elements is shrunk for all but the first steps."""
_CONDITIONS = {
    "on_nonfinite": "a gradient is not finite",
    "count": "a parameter has no gradient",
    "precision.weights": "the weights have 16 bits",
    "moving_average.overwrite_on_finalize": "a fit ends",
    "moving_average.buffers": "the model has buffers",
}
_PASS_IT = "Pass your model as params, or --model to the command."


@dataclasses.dataclass(frozen=True)
class Case:
    """Two sides on a small model."""

    view: View
    originals: Sequence[Runner]
    labels: Sequence[Label]
    tolerance: float
    horizon: int | None
    """The user's argument to `compare`."""
    steps_per_update: int = 1
    runners: Sequence[Runner] = ()
    """After `confirmed`, these run in place of `originals`. A whole reading can skip ahead."""
    of_average: bool = False
    is_average_alone: bool = False
    """Whether plain SGD carries the sides' averages, because the sides cannot be read."""

    @functools.cached_property
    def course(self) -> Course:
        return planned(self.labels, self.steps_per_update, self.horizon)

    @property
    def is_read(self) -> bool:
        return all(label.is_whole for label in self.labels)

    @property
    def running(self) -> Sequence[Runner]:
        return self.runners or self.originals

    @property
    def rounding(self) -> float:
        pairs = zip(self.running, self.labels, strict=True)
        return max(x.rounding if side.framework else FLOAT64 for (side, _), x in pairs)

    def trial(self, counts: Sequence[int], scale: float = 1.0) -> Trial:
        return Trial(self.view, counts, scale, paces(self.labels), self.of_average)

    def bench(self, trial: Trial, tick: Callable[[], object] = tuple) -> Bench:
        return Bench(trial, self.tolerance, self.rounding, tick, least_move(self.running))

    def follower(self, tick: Callable[[int], object] = int) -> Follower:
        return Follower(
            self.trial(()), self.running, self.course, self.rounding, self.tolerance, tick
        )

    def confirmed(self) -> "Case":
        """The case in which a reading is whole only if it makes its optimizer's first steps."""
        trial = self.trial(range(min(_CONFIRMING_STEPS, self.course.explored)))
        bench, labels, runners = self.bench(trial), [], []
        for runner, label in zip(self.originals, self.labels, strict=True):
            if label.is_whole and label.reading and runner.side.framework:
                read = simulated(label.reading, runner.view)
                try:
                    with warnings.catch_warnings():
                        warnings.simplefilter("ignore")  # The optimizer itself has given them.
                        is_whole = bench.agree(trial.path(read), trial.path(runner))
                except SpecError:
                    is_whole = False
                runner, label = read if is_whole else runner, label._replace(is_whole=is_whole)
            labels.append(label)
            runners.append(runner)
        return dataclasses.replace(self, labels=labels, runners=runners)

    def with_spec(self, position: int, spec: Spec) -> "Case":
        """The case with a spec in place of one side. The spec uses the names of `view`."""
        runners, labels = list(self.running), list(self.labels)
        runners[position] = simulated(spec, self.view)
        labels[position] = Label(*labels[position][:2], spec, FLOAT64, is_whole=True)
        return dataclasses.replace(self, runners=runners, labels=labels)

    @functools.cached_property
    def readings(self) -> list[Settings | None]:
        """Each side's reading, with selectors that use the names of `view`."""

        def common(spec: Spec | None, own: View) -> Settings | None:
            if spec is None:
                return None
            if spec.parameters:  # Its selectors go by roles of its own.
                return flat(spec)
            return in_terms_of(flat(spec), own, self.view)

        pairs = zip(self.labels, self.running, strict=True)
        return [common(label.reading, view) for label, (_, view) in pairs]


def models_of(params: Any, sides: Sequence[Side]) -> list[View]:
    """One view for both sides, or a view for each."""
    if params is None:
        return _held([x for side in sides if (x := side.held()) is not None])
    if isinstance(params, Iterator):
        params = list(params)
    if isinstance(params, (tuple, list)) and len(params) == 2 and _are_two_models(params):
        return [*map(View.of, params)]
    return [View.of(params)]


def _held(held: Sequence[Any]) -> list[View]:
    """The views of the optimizers' own parameters. Two copies of a model pair in their order."""
    views = [*map(View.of, held)] or [View.of(None)]
    if len(views) == 1 or views[0].backend != views[1].backend:
        return views
    (first, second), (ours, theirs) = views, ({*map(id, trees.flatten(x).values())} for x in held)
    if ours & theirs or [x.shape for x in first.infos] != [x.shape for x in second.infos]:
        return [first]
    frozen = {x.name for x in itertools.compress(first.infos, ~second.trained)}
    return [first, dataclasses.replace(second, infos=first.infos, untrained=frozen)]


def _are_two_models(items: Sequence[Any]) -> bool:
    """Whether the two items are two models, and not two parts of one tree."""
    leaves = trees.flatten(items).values()
    if not any(hasattr(leaf, "shape") for leaf in leaves):
        return True
    try:
        return len({backend.detect(x).name for x in items}) > 1
    except TypeError:
        return False


def _paired(first: View, second: View, names: Names | None) -> View:
    if statistics := [x.name for x in (*first.infos, *second.infos) if x.is_statistic]:
        raise ValueError(f"pass the parameters alone, without {listed(statistics)}")
    given = read_names(names)
    if isinstance(given, Checked):  # A parity report's names may be for all of flax's variables.
        given = respelled(given, *({x.name for x in view.infos} for view in (first, second)))
    try:
        return second.laid_over(first, given, Alike())[0]
    except CheckpointError as error:
        raise ValueError(
            f"params: b's model takes a's weights as it would a checkpoint's, and {error} "
            "(A Keras model lists only its trainable variables.)"
        ) from None


class Pair:
    """Two sides, each with its view of one set of weights."""

    def __init__(self, sides: Sequence[Side], models: Sequence[View], names: Names | None) -> None:
        self.sides, self._models, self._names = sides, models, names
        first = models[0]
        second = _paired(first, models[1], names) if len(models) > 1 else first
        # What only one of two models freezes is a difference between the sides.
        is_frozen = ~(first.trained | first.flags_from(second, second.trained))
        frozen = {x.name for x in itertools.compress(first.infos, is_frozen)}
        self.view = dataclasses.replace(first, untrained=frozen)
        both = zip(sides, (first, second), strict=True)
        self.runners = [Runner(side, side.view(model)) for side, model in both]

    def small(self) -> "Pair":
        if sum(self.view.sizes) <= SMALL:
            return self
        return Pair(self.sides, [x.shrunk() for x in self._models], self._names)

    def labels(self) -> list[Label]:
        with Trial(self.view, ()).started(self.runners) as runs:
            return [Label(*(getattr(x, name) for name in Label._fields)) for x, _ in runs]


def are_alike(a: Settings, b: Settings) -> bool:
    return all(a.get(key) == b.get(key) for key in {*a, *b} - {*SLIGHT})


def require_the_model(case: Case) -> None:
    """Refuses a verdict on settings whose effect the built-in network cannot show."""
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
        keys = [x for x in paths if x in RULES[a["name"]].__struct_fields__]
        if ("8bit" in state_precisions(a)) != ("8bit" in state_precisions(b)):
            keys.append("precision.state")  # Its tensors are small, and stay in bfloat16.
        if keys:
            raise ValueError(
                f"they differ in {listed(keys)}, which the shapes of the built-in network do not "
                f"show. {_PASS_IT}"
            )


def _select_alike(a: Spec, b: Spec) -> bool:
    """Whether two specs select the same parameters for the same settings, on any model."""
    first, second = ([*optional.entries(vars(optional.ignored(x)))] for x in (a, b))
    return [x for x in first if optional.patterns_of(x[1])] == [
        x for x in second if optional.patterns_of(x[1])
    ]


def compact_states(case: Case) -> Iterator[str]:
    """A note on compact state, unless the sides are specs with the same precisions."""
    kinds = [state_precisions(x) if x else ["float32"] for x in case.readings]
    if kinds[0] != kinds[1]:
        for side, each in zip("ab", kinds, strict=True):
            if compact := sorted({*each} - {"float32"}):
                yield (
                    f"{side} has precision.state {' and '.join(compact)}, whose rounding only the "
                    "same setting follows. To compare the rest, set it to float32"
                )


def parting_conditions(case: Case) -> Iterator[str]:
    """For sides that agree, a note on the events that could still part them."""
    a, b = (
        # A library's own optimizer takes any gradient, whatever its reading would do.
        x | {"on_nonfinite": "ignore"} if x and label.library and side.framework else x
        for x, label, (side, _) in zip(case.readings, case.labels, case.originals, strict=True)
    )
    keys = [key for key in _CONDITIONS if a and b and key in differing(a, b)]
    if keys:
        events = (f"{_CONDITIONS[key]} ({key})" for key in keys)
        yield f"they may part if {', or if '.join(events)}"
