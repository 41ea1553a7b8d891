"""From a spec to a library's own optimizer.

A dialect only proposes a config. Reading it back and comparing the two specs decides whether it
is exact, so writing cannot disagree with reading.
"""

import copy
import functools
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from optiframe.backend import registry as backends
from optiframe.base.halves import half_of
from optiframe.dialects import curves, differences, registry
from optiframe.dialects.differences import Difference
from optiframe.dialects.table import Data, Dialect
from optiframe.errors import OptiframeWarning, SpecError, listed
from optiframe.params import ParamInfo
from optiframe.plan import treatment
from optiframe.plan.plan import Plan
from optiframe.rules import is_original
from optiframe.schedules import Function, Schedule, nominal
from optiframe.spec import Spec, SpecLike
from optiframe.spec.groups import family


class Translation(NamedTuple):
    """A library's nearest config for a spec."""

    config: Data
    lacks: list[str]
    """The reasons why the config is not exact. The list is empty if it is."""
    notes: list[str]
    """Differences in arithmetic that do not show with these settings."""


def to_stock(spec: SpecLike, library: str, params: Any = None) -> Any:
    """Build a spec from one library's own optimizer classes, without any class of optiframe.

    The result makes the same updates as the spec while all gradients are finite, every parameter
    has a gradient, and nothing else sets the learning rate. Either value of the spec's `count` is
    therefore accepted. At a constant learning rate, either value of `lr_in_momentum` is accepted,
    and the weight decay modes `decoupled` and `unscaled` are converted into each other.
    [Porting](../porting.md) lists the limits.

    On torch, the clipping and the scheduler run as hooks of `step`, so do not step
    `optimizer.scheduler` yourself. A copy or a pickle keeps both hooks. `state_dict()` includes the
    scheduler's state, and `load_state_dict` refuses a state dict that lacks it.

    Args:
        spec: The optimizer to build, as a dict, the path of a file, the name of a preset or a
            rule, or a `Spec`.
        library: One of "torch", "keras", "keras2", "tfa", "optax", "tensorforce",
            "tensorforce0.6" and "d3rlpy". Both "keras2" and "tfa" use Addons where the spec
            needs it.
        params: The model or its parameters. torch always needs them. The other libraries need them
            only if the spec selects parameters, as a group does.

    Returns:
        The library's optimizer, or a config dict for Tensorforce and d3rlpy. For Keras 2 and
            Addons, a spec with groups gives a `MultiOptimizer`. For optax, a spec with lookahead
            gives a transformation that takes `optax.LookaheadParams`. Tensorforce 0.5.5 always
            clips, so a spec without clipping gets a limit of 1e30 there.

    Raises:
        SpecError: The spec or `library` is invalid, or the library cannot make the same updates.
            The message lists what the library lacks. Compact optimizer state is always refused.
            16-bit parameters need `precision: {weights: nearest}` in the spec, and stacked layers
            whose slices would be updated separately need `tensors: as_stored`.
        TypeError: For torch, `params` is missing or holds param group dicts.
        ValueError: There are no parameters to train, or the Keras model has not been built.
        ImportError: The library is not installed, or "keras" was asked for under Keras 2.

    Examples:
        >>> import optiframe, torch
        >>> spec = {"name": "adamw", "lr": 3e-4}
        >>> optimizer = optiframe.to_stock(spec, "torch", torch.nn.Linear(2, 1))
        >>> type(optimizer) is torch.optim.AdamW, optimizer.param_groups[0]["lr"]
        (True, 0.0003)
    """
    spec, dialect = Spec(spec), registry.load(library, "library")
    for backend in backends.every():
        if dialect.name in backend.libraries:
            return backends.load(backend.name).build_stock(spec, dialect.name, params)
    config = exact(spec, dialect.name)
    for caveat in dialect.caveats(spec):
        warnings.warn(caveat, OptiframeWarning, stacklevel=2)
    return config


def exact(spec: Spec, library: str) -> Data:
    """The library's config for a spec, or an error that lists what the library lacks."""
    dialect = registry.DIALECTS[library]
    translation = translate(spec, dialect)
    if translation.lacks:
        raise lacking(dialect.title, translation.lacks)
    return translation.config


def lacking(title: str, reasons: Iterable[str]) -> SpecError:
    return SpecError(
        f"{title} cannot run this spec exactly:" + "".join(f"\n- {r}." for r in reasons)
    )


def check_precision(spec: Spec, title: str, dtypes: Iterable[Any]) -> None:
    """Refuse 16-bit weights that the spec would compensate. Stock optimizers round to nearest."""
    half = next(filter(None, map(half_of, dtypes)), None)
    if half and spec.precision.weights == "compensated":
        reason = (
            f"precision.weights: {title} loses what rounding drops from {half.name} weights, which "
            "this spec would keep. Set it to nearest to accept that"
        )
        raise lacking(title, [reason])


def check_tensors(spec: Spec, title: str, described: Sequence[ParamInfo]) -> None:
    """Refuse arrays that the spec would slice. Stock optimizers take each array for one tensor."""
    infos = treatment.resolved(spec, described)
    if names := [info.name for info in infos if treatment.differs_as_stored(spec, info)]:
        reason = (
            f"tensors: {title} takes {listed(names)} as stored, where this spec would see a "
            "stack's slices or a kernel's heads. Set it to as_stored to accept that"
        )
        raise lacking(title, [reason])


def translate(spec: Spec, dialect: Dialect) -> Translation:
    """The library's nearest config. Raises `SpecError` if it has nothing near the spec's rule."""
    spec.require_lengths()
    wanted = family(spec.name)
    names = [n for n, entry in dialect.entries.items() if family(entry.rule) == wanted]
    if not (names and is_original(spec.rule)):
        whose = "equal of this program's " if names else ""
        raise lacking(dialect.title, [f"name: {dialect.title} has no {whose}{spec.name}"])
    names.sort(key=lambda name: dialect.entries[name].rule != spec.name)
    # A callable cannot be written; proposing its nominal value lets the comparison say so.
    proposed = changed(spec, lr=nominal(spec.lr)) if isinstance(spec.lr, Function) else spec
    blocks = ("rule", "clip_norm", "lookahead")
    proposed = changed(proposed, **{key: curves.settled(getattr(spec, key)) for key in blocks})
    attempts: list[tuple[Data, str, list[Difference]]] = []
    failure = None
    for name in names:
        try:
            config = dialect.propose(proposed, name)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", OptiframeWarning)
                got = Spec({"dialect": dialect.name, **config})
        except SpecError as error:
            failure = failure or error
        else:
            got = got if dialect.absent_gradients else changed(got, count=spec.count)
            attempts.append((config, name, differences.between(spec, got)))
    if not attempts:
        raise lacking(dialect.title, [str(failure).rstrip(".")])
    config, name, found = min(attempts, key=_distance)
    owner = f"{dialect.title}'s {name}".replace("Addons's", "Addons'")
    lacks = [d.describe(owner) for d in found if not d.harmless]
    return Translation(config, lacks, [d.describe(owner) for d in found if d.harmless])


def _distance(attempt: tuple[Data, str, list[Difference]]) -> tuple[int, int, int, bool]:
    config, _, found = attempt
    extra_stage = isinstance(config.get("weight_decay"), dict)
    missing = sum(d.got is None for d in found)
    return sum(not d.harmless for d in found), missing, len(found), extra_stage


def changed(spec: Spec, **fields: Any) -> Spec:
    """A copy of the spec with these fields replaced. Nothing is checked."""
    result = copy.copy(spec)
    result.__dict__.update(fields)
    return result


def excluding(spec: Spec, selectors: Sequence[str] = ()) -> Spec:
    """The spec with other selectors, or none, exempt from weight decay."""
    decay = spec.weight_decay
    return changed(spec, weight_decay=decay and replace(decay, exclude=tuple(selectors)))


def split(spec: Spec, infos: Sequence[ParamInfo]) -> list[tuple[Spec, list[int]]]:
    """Split a spec into specs without groups or exclusions, each with its parameters' positions.

    Frozen parameters are left out.
    """
    plan = Plan(spec, infos)
    plan.check_selectors()
    parts: dict[Spec, list[int]] = {}
    for cohort, indices in plan.cohorts.items():
        rate = plan.settings[cohort.sources.rate].value
        for key, power in cohort.sources.factors:
            if isinstance(factor := plan.settings[key].value, Schedule):
                rate = functools.reduce(curves.times, [factor] * power, rate)
            else:
                rate = curves.scaled(rate, factor**power)
        if opted_out := {x.key for x in spec.stages()} - {x.key for x in cohort.stages}:
            raise SpecError(f"groups: no stock optimizer leaves a group out of {min(opted_out)}.")
        own = {"rule": cohort.rule, "lr": rate, "weight_decay": cohort.decay}
        precision = replace(spec.precision, state=cohort.precision)
        part = excluding(changed(spec, **own, precision=precision, groups=(), layer_decay=None))
        parts.setdefault(part, []).extend(indices)
    return [(part, sorted(indices)) for part, indices in parts.items()]


def undecayed(spec: Spec, infos: Sequence[ParamInfo]) -> list[int]:
    """The positions of the parameters that `weight_decay.exclude` selects."""
    plan = Plan(changed(spec, groups=(), layer_decay=None), infos)
    plan.check_selectors()
    return [i for i, cohort in enumerate(plan.cohort_of) if cohort and cohort.decay is None]
