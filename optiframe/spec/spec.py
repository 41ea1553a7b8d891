"""The frozen, fully explicit description of an optimizer."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Union

from msgspec.structs import asdict, replace

from optiframe.base.fields import (
    NonNegative,
    Options,
    Period,
    choose,
    invalid,
    plain,
    read,
    rename,
    to_data,
)
from optiframe.base.traced import Traced, holds
from optiframe.errors import MethodError, SpecError
from optiframe.rules import Rule
from optiframe.rules.sgd import SGD
from optiframe.schedules import Schedule, Value, read_value
from optiframe.schedules.base import Auto, needs_length
from optiframe.solvers import LineSearch, LossRule, MultiStep, Sam, Solver, Subsample
from optiframe.spec import combinations, files, optional, probing
from optiframe.spec.extending import extended, resolved
from optiframe.spec.groups import Group, read_groups, read_rule
from optiframe.spec.layers import LayerDecay, read_layer_decay
from optiframe.spec.parameters import Statement, read_parameters
from optiframe.spec.precision import Precision, read_precision
from optiframe.stages import STAGES, Stage
from optiframe.stages.accumulate import Accumulate
from optiframe.stages.adaptive_clip import AdaptiveClip
from optiframe.stages.average import MovingAverage
from optiframe.stages.cautious import Cautious
from optiframe.stages.centralize import Centralize
from optiframe.stages.clip import ClipNorm, ClipValue
from optiframe.stages.clip_update import ClipUpdate
from optiframe.stages.decay import WeightDecay
from optiframe.stages.lookahead import Lookahead
from optiframe.stages.maximize import Maximize
from optiframe.stages.noise import GradientNoise
from optiframe.upgrade import specs

FORMAT = 1
SpecLike = Union["Spec", Mapping[str, Any], str, os.PathLike[str]]

CHOICES = {
    "on_nonfinite": ("skip", "raise", "ignore"),
    "count": ("per_parameter", "shared"),
    "tensors": ("by_layer", "as_stored"),
}
"""The settings of the step itself. Each defaults to its first choice."""
MAX_SKIPS = 100
"""The default number of skipped updates in a row at which an error is raised."""


class Dialects(Protocol):
    """Reads other libraries' configs. It imports this module, so the package hands it to `Spec`."""

    def read(self, name: Any, data: dict[str, Any], parse: Callable[[Any], Any]) -> Any:
        """Translate `data` from the dialect `name` into a spec's data, and `parse` that."""

    def hint(self, data: Mapping[str, Any]) -> str:
        """A sentence that names the dialect that `data` seems to be in, or ""."""


def chain_keys() -> tuple[str, ...]:
    """The keys that stand beside a rule's name and options."""
    of_stages = (key for stage in STAGES.values() for key in (stage.key, *stage.shorthands))
    others = ("groups", "layer_decay", "parameters", "precision", *CHOICES, "max_skips")
    return ("lr", *of_stages, *others)


class Spec:
    """The description of an optimizer, checked and with every default filled in.

    Every function that takes a spec also takes a dict, a path or a name. Make a `Spec` yourself to
    check a spec early, to read its settings, or to save it. [The spec](../spec.md) describes the
    keys. A `Spec` cannot be changed. It is hashable, and two specs with the same settings are
    equal.

    The spec's keys are attributes, such as `spec.lr`. The settings under a key are attributes of
    that attribute, such as `spec.lookahead.period`, and the rule's options are attributes of
    `spec.rule`. A stage that is off is None. The key of a stage that you have registered is an
    attribute too. A scheduled setting is an object with the schedule's keys, such as
    `spec.lr.peak`. For a schedule with `steps: auto`, read those keys from `to_dict()` instead.

    Args:
        source: A dict or another mapping, the path of a JSON, YAML or TOML file, the name of a
            preset or of a rule, or another `Spec`. The name of a preset or a rule wins over a file
            of the same name.

    Attributes:
        rule: The update rule. Its options are its attributes, such as `spec.rule.betas`.
        lr: The learning rate, as a number or a schedule.
        accumulate: The number of calls whose gradients are averaged into one update.
        maximize: Whether the optimizer climbs the gradient.
        clip_norm: The settings for clipping the gradient's norm. The limit is `clip_norm.value`.
        clip_value: The limit on each element of the gradient, as a number or a schedule.
        adaptive_clip: The settings of adaptive gradient clipping.
        centralize: The settings of gradient centralization.
        gradient_noise: The settings of the noise that is added to the gradient.
        cautious: The settings of cautious updates.
        weight_decay: The settings of the weight decay, such as `value`, `mode` and `exclude`. A
            spec without decay has None, or a `value` of 0 if its rule has a mode of decay.
        clip_update: The settings for clipping the change of the weights.
        lookahead: The settings of lookahead.
        moving_average: The settings of the moving average of the weights.
        sam: The settings of sharpness-aware minimization.
        line_search: The settings of the line search.
        subsample: The settings for updating on a random part of the batch.
        multi_step: The settings for making several updates in one call.
        groups: The [groups](../groups.md), as a tuple. Each has its keys as attributes, such as
            `match` and `lr_scale`.
        layer_decay: The settings of the layer-wise learning rate decay, or None.
        parameters: The entries that state a parameter's role or layout, as a tuple.
        precision: How 16-bit weights are rounded (`precision.weights`), and how the optimizer's
            state is stored (`precision.state`).
        on_nonfinite: What a NaN or an infinity in the gradient causes: "skip", "raise" or "ignore".
        max_skips: The number of skipped updates in a row at which the step raises an error.
        count: Whose updates bias correction counts: "per_parameter" or "shared".
        tensors: Whether a stack of layers counts as several tensors ("by_layer") or as one
            ("as_stored").

    Raises:
        SpecError: The spec has an unknown key, a value that is not allowed, or parts that cannot
            be combined. Or its file is missing or cannot be parsed.

    Examples:
        >>> import optiframe
        >>> spec = optiframe.Spec({"name": "adamw", "lr": 3e-4, "clip_norm": 1.0})
        >>> spec.lr, spec.clip_norm.value, spec.rule.betas
        (0.0003, 1.0, (0.9, 0.999))
        >>> spec.lookahead is None
        True
    """

    dialects: ClassVar[Callable[[], Dialects]]

    # The keys of format 1 are always among the instance's fields. The key of a stage that was
    # registered later is there only while the stage is on, so a spec without that stage is the same
    # in every program.
    rule: Rule
    lr: Value
    accumulate: int
    maximize: bool
    clip_norm: ClipNorm | None
    clip_value: Value | None
    adaptive_clip: AdaptiveClip | None
    centralize: Centralize | None
    gradient_noise: GradientNoise | None
    cautious: Cautious | None
    weight_decay: WeightDecay | None
    clip_update: ClipUpdate | None
    lookahead: Lookahead | None
    sam: Sam | None
    line_search: LineSearch | None
    subsample: Subsample | None
    multi_step: MultiStep | None
    moving_average: MovingAverage | None
    groups: tuple[Group, ...]
    layer_decay: LayerDecay | None
    parameters: tuple[Statement, ...]
    precision: Precision
    on_nonfinite: str
    count: str
    tensors: str
    max_skips: int

    __slots__ = ("__dict__", "__weakref__", "_stages", "warns_of_idle_patterns")
    """`warns_of_idle_patterns` is no key of the spec, and is usually unset. If it is set, an
    optional pattern that matches no parameter gives a warning."""

    def __init__(self, source: SpecLike) -> None:
        data: Any = source
        if isinstance(source, Spec):
            vars(self).update(vars(source))
        elif isinstance(source, (str, os.PathLike)):
            data = resolved(source)
            try:
                vars(self).update(_read_fields(extended(data, source)))
            except SpecError as error:
                raise SpecError(f"{os.fspath(source)}: {error}") from None
        else:
            vars(self).update(_read_fields(extended(source)))
        if hasattr(source, "warns_of_idle_patterns") or specs.makes_patterns_optional(data):
            object.__setattr__(self, "warns_of_idle_patterns", True)
        combinations.check(self)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Spec":
        """Read a spec from a file. This is the same as `Spec(path)`.

        Args:
            path: A JSON, YAML or TOML file, or the name of a preset or a rule. A file that does not
                end in `.json` or `.toml` is read as YAML.

        Returns:
            The checked spec.

        Raises:
            SpecError: The file is missing, cannot be parsed, or does not hold a valid spec.
        """
        return cls(path)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the spec to a file, with every default spelled out.

        The file is complete in itself, even if the spec extends a preset or another file.

        Args:
            path: The file to write, in a folder that exists. Its ending chooses the format:
                `.json`, `.yaml`, `.yml` or `.toml`. An existing file is replaced.

        Raises:
            SpecError: The path has another ending, or the spec holds something that is not plain
                data, such as a Python function for a schedule.
            OSError: The file cannot be written.

        Examples:
            >>> import optiframe
            >>> spec = optiframe.Spec({"extends": "gpt2", "clip_norm": 0.5})
            >>> spec.save("spec.yaml")
            >>> optiframe.Spec.load("spec.yaml") == spec
            True
        """
        files.write(self.to_dict(), path)

    def to_dict(self) -> dict[str, Any]:
        """Convert the spec to plain JSON data, for example to log it with a run.

        Returns:
            A new dict with the defaults spelled out. `Spec` reads it back as an equal spec.

        Raises:
            SpecError: The spec holds something that is not plain data, such as a Python function
                for a schedule.

        Examples:
            >>> import optiframe
            >>> data = optiframe.Spec("adamw").to_dict()
            >>> data["lr"], data["betas"]
            (0.001, [0.9, 0.999])
        """
        chain = {key: to_data(value) for key, value in vars(self).items()}
        rule = chain.pop("rule")
        return {"format": FORMAT, **rule, **optional.with_key(vars(self), chain)}

    @property
    def name(self) -> str:
        """The name of the spec's rule in optiframe's own spelling, such as "adamw"."""
        return self.rule.name

    def stages(self) -> tuple[Stage, ...]:
        """The stages that are on, in the order in which they run. No later registration counts."""
        stages: tuple[Stage, ...] | None = getattr(self, "_stages", None)
        if stages is None:
            object.__setattr__(self, "_stages", stages := stages_in(vars(self)))
        return stages

    def schedules(self) -> Iterator[tuple[str, Schedule]]:
        """Each scheduled setting, with its path."""
        for key, value in vars(self).items():
            yield from _schedules(key, value)

    def require_lengths(self) -> None:
        """Refuse a schedule with `steps: auto` that no training loop has given a length."""
        for path, schedule in self.schedules():
            if isinstance(schedule, Auto) and schedule.length is None:
                raise needs_length(path)

    @property
    def needs_loss(self) -> str | None:
        """The rule or key for which gradients are not enough, if there is one."""
        solvers = (stage.key for stage in self.stages() if isinstance(stage, Solver))
        return self.name if isinstance(self.rule, LossRule) else next(solvers, None)

    @property
    def tries_steps(self) -> bool:
        """Whether an update looks at the loss's value, or at other weights than the model's."""
        return bool(self.line_search or self.sam or isinstance(self.rule, LossRule))

    @property
    def is_traced(self) -> bool:
        return holds(tuple(vars(self).values()), Traced)

    def __eq__(self, other: object) -> bool:
        """Compare without `optional`, which changes no number."""
        if not isinstance(other, Spec):
            return NotImplemented
        return vars(optional.ignored(self)) == vars(optional.ignored(other))

    def __hash__(self) -> int:
        return hash(frozenset(vars(optional.ignored(self)).items()))

    if not TYPE_CHECKING:  # A type checker would take any name for an attribute.

        def __getattr__(self, name: str) -> None:
            if name not in STAGES:
                raise AttributeError(f"'Spec' object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(specs.unpickled(fields, _read_chain({}, SGD())))

    def __repr__(self) -> str:
        try:
            return f"Spec({self.to_dict()})"
        except SpecError:
            return f"<Spec {self.name} with a callable or traced setting>"


def stages_in(fields: Mapping[str, Any]) -> tuple[Stage, ...]:
    """The stages among a spec's attributes, which are in the order of the chain."""
    every = (stage_of(key, value) for key, value in fields.items())
    return tuple(stage for stage in every if stage is not None)


def stage_of(key: str, attribute: Any) -> Stage | None:
    """The stage that an attribute stands for. Three stages are shown as their one value."""
    if isinstance(attribute, Stage):
        return attribute
    if key == Accumulate.key and attribute > 1:
        return Accumulate(attribute)
    if key == Maximize.key and attribute:
        return Maximize()
    return ClipValue(attribute) if key == ClipValue.key and attribute is not None else None


def _read_stages(data: Mapping[str, Any], rule: Rule) -> Iterator[tuple[str, Any]]:
    for key, kind in STAGES.items():
        if (stage := kind.read(data, rule)) is not None:
            if not isinstance(stage, kind):
                raise MethodError(
                    f"{key}.read returned a {type(stage).__name__}. Define a read that returns a "
                    f"{kind.__name__}, or None if the stage is off."
                )
            probing.require_movable(stage, key)
        if kind is Accumulate:
            yield key, stage.calls if isinstance(stage, Accumulate) else 1
        elif kind is Maximize:
            yield key, stage is not None
        elif type(stage) is ClipValue:
            yield key, stage.value
        elif stage is not None or key in Spec.__annotations__:
            yield key, stage


def _schedules(path: str, value: Any) -> Iterator[tuple[str, Schedule]]:
    if isinstance(value, Schedule):
        yield path.removesuffix(".value"), value
    elif isinstance(value, Options):
        for name in value.__struct_fields__:
            yield from _schedules(f"{path}.{name}", getattr(value, name))
    elif isinstance(value, tuple):
        for position, item in enumerate(value):
            yield from _schedules(f"{path}[{position}]", item)


def with_schedules(spec: Spec, change: Callable[[Schedule], Schedule]) -> Spec:
    """A copy of the spec in which each of its `schedules` has gone through `change`."""

    def changed(value: Any) -> Any:
        if isinstance(value, Schedule):
            return change(value)
        if isinstance(value, Options):
            return replace(value, **{name: changed(x) for name, x in asdict(value).items()})
        return tuple(map(changed, value)) if type(value) is tuple else value

    result = object.__new__(Spec)
    vars(result).update({key: changed(value) for key, value in vars(spec).items()})
    return result


def _read_fields(source: Any) -> dict[str, Any]:
    if not isinstance(source, Mapping):
        raise invalid("", source, "a dict such as {'name': 'adam'}, a path or a preset name")
    data = plain(source)
    data.pop("$schema", None)
    version = read(data.pop("format", FORMAT), Period, "format")
    if version > FORMAT:
        raise invalid("format", version, f"at most {FORMAT}", " Upgrade optiframe to read it.")
    if (dialect := data.pop("dialect", None)) is not None:
        return dict(Spec.dialects().read(dialect, data, _read_native))
    try:
        return _read_native(data)
    except SpecError as error:
        raise SpecError(f"{error}{Spec.dialects().hint(data)}") from None


def _read_native(data: Mapping[str, Any]) -> dict[str, Any]:
    data = rename(data, {"learning_rate": "lr"}, "")
    return _read_chain(data, read_rule(data, "", chain_keys()))


def _read_chain(data: dict[str, Any], rule: Rule) -> dict[str, Any]:
    """All of a spec's attributes, with the default for each key that `data` lacks."""
    data = dict.fromkeys(rule.requires, True) | data
    lr = read_value(data.get("lr", rule.default_lr), NonNegative, "lr")
    fields: dict[str, Any] = {"rule": rule, "lr": lr}
    fields |= _read_stages(data, rule)
    fields["groups"] = read_groups(data.get("groups"), rule, fields["weight_decay"])
    fields["layer_decay"] = read_layer_decay(data.get("layer_decay"))
    fields["parameters"] = read_parameters(data.get("parameters"))
    fields["precision"] = read_precision(data.get("precision"))
    for key, choices in CHOICES.items():
        fields[key] = choose(data.get(key, choices[0]), choices, key)
    fields["max_skips"] = read(data.get("max_skips", MAX_SKIPS), Period, "max_skips")
    return fields
