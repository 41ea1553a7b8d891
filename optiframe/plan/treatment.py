"""What a spec does to one parameter: its groups, its rule, its slots, and if it is sliced."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from optiframe.compiler.graph import CALL, REDUCTIONS, VIEWS, Graph
from optiframe.params import ParamInfo, selects, stating
from optiframe.params.infer import bare
from optiframe.rules import Rule
from optiframe.rules.base import Slot
from optiframe.spec import Spec, probing
from optiframe.spec.groups import Group
from optiframe.spec.parameters import stated
from optiframe.stages import ParamUpdate, Stage
from optiframe.stages.base import defines, stored_name
from optiframe.stages.decay import WeightDecay


def matching_groups(spec: Spec, info: ParamInfo) -> list[int]:
    groups = enumerate(spec.groups)
    return [at for at, group in groups if any(selects(x, info) for x in group.match)]


def overriding_groups(spec: Spec, positions: Sequence[int]) -> dict[str, int]:
    """For each override, the last of these groups that gives it."""
    return {name: position for position in positions for name in spec.groups[position].overrides()}


def state_precision(spec: Spec, overriding: Mapping[str, int]) -> str:
    """The `precision.state` of a parameter with these `overriding_groups`."""
    own = spec.groups[overriding["precision"]].precision if "precision" in overriding else None
    return (own or spec.precision).state


def is_spared(decay: WeightDecay, info: ParamInfo) -> bool:
    """Whether `decay` excludes a parameter. While its role is a guess, its name's role counts."""
    if info.doubts[1:] and (role := bare.named_role(info)):
        info = dataclasses.replace(info, role=role)
    return any(selects(selector, info) for selector in decay.exclude)


def has_lazy_rows(rule: Rule, info: ParamInfo) -> bool:
    """Whether all-zero rows of a dense gradient count as absent.

    They do in tables. In a dense layer a zero row is a dead unit, and frameworks disagree on
    which axis holds the rows. In a vector, a zero is a gradient like any other.
    """
    return rule.lazy and len(info.slice_shape) > 1 and (info.bare or info.role == "embedding")


class Treatment(NamedTuple):
    rule: Rule
    decay: WeightDecay | None
    overrides: dict[str, Any]
    comes_first: bool
    """Whether `layer_decay` places the parameter before the numbered layers."""
    lazy_rows: Any
    """The stored axes that index the rows, if the rule skips rows with no gradient."""
    stack: tuple[Any, ...]
    """The stack's shape and axes if the chain runs on each slice, or else empty."""
    layout: Any
    """The part of the layout that the rule depends on."""
    stages: tuple[Any, ...]
    """Each stage that acts on the parameter, with the layout that the stage sees."""


def treatment(spec: Spec, info: ParamInfo) -> Treatment | None:
    """What the spec does to a parameter, or None if the parameter is frozen."""
    chosen = overriding_groups(spec, matching_groups(spec, info)).items()
    given = {name: spec.groups[position].overrides()[name] for name, position in chosen}
    if given.pop("frozen", False) or info.is_statistic:
        return None
    one = info.one_slice()
    rule, decay = probing.adapted(given.pop("rule", spec.rule), one), spec.weight_decay
    decay = given.pop("weight_decay", decay)
    if decay and is_spared(decay, info):  # A decay of 0 stays, since it may be raised later.
        decay = None
    own = own_stages(spec, one, given)
    is_sliced = info.stacked and reads_whole_tensor(rule, [*spec.stages(), *own], info.slice_shape)
    return Treatment(
        rule,
        decay,
        given,
        bool(spec.layer_decay and spec.layer_decay.comes_first(info)),
        has_lazy_rows(rule, info) and {x for axes in info.layout[: info.stacked + 1] for x in axes},
        (info.stack_shape, info.axes[: info.stacked]) if is_sliced else (),
        rule.layout_key(one.layout) if rule.canonical else None,
        tuple(_effect(stage, one) for stage in own),
    )


def guessing_outputs(spec: Spec, info: ParamInfo) -> list[Rule | Stage]:
    """The parts whose numbers depend on which axis of a bare kernel holds its outputs.

    One with a `bare_outputs` has been told. One that treats a matrix and its transpose alike never
    asks for the outputs.
    """
    if not info.bare or info.role != "kernel" or spec.tensors == "as_stored":
        return []
    every: list[Any] = [spec.rule, *(x.rule for x in spec.groups if x.rule), *spec.stages()]
    if not any(x.canonical or probing.tells_apart(x) for x in every):
        return []
    one, found = info.one_slice(), treatment(spec, info)
    if found is None or len(layout := one.layout) < 2:
        return []
    readings = [(((0,), (1,)), ((1,), (0,))), (layout, (layout[-1], layout[-2], *layout[:-2]))]
    parts: list[Rule | Stage] = [found.rule, *own_stages(spec, one, found.overrides)]
    return [
        part
        for part in parts
        if part.canonical
        and getattr(part, "bare_outputs", None) is None
        and all(part.layout_key(a) != part.layout_key(b) for a, b in readings)
    ]


def takes(spec: Spec, info: ParamInfo) -> bool:
    """Whether all rules and stages can declare slots for a parameter. Some need certain ranks."""
    parts: list[Any] = [spec.rule, *(x.rule for x in spec.groups if x.rule), *spec.stages()]
    try:
        for own in filter(None, (probing.adapted(part, info) for part in parts)):
            declared_slots(own, info)
    except Exception:  # A user's code may raise anything for a shape that its model lacks.
        return False
    return True


def own_stages(spec: Spec, one: ParamInfo, overrides: Mapping[str, Any]) -> list[Stage]:
    """The stages that act on a parameter or slice with these overrides, each adapted to it."""
    on = (stage for stage in spec.stages() if overrides.get(stage.key) is not False)
    return [own for stage in on if (own := probing.adapted(stage, one)) is not None]


def _effect(stage: Stage, one: ParamInfo) -> tuple[Any, ...]:
    """What tells a stage's numbers apart. A `layout_key` of its own also covers its variants."""
    variant = stage.key if defines(stage, "layout_key") else stage
    return variant, stage.layout_key(one.layout) if stage.canonical else None


def resolved(spec: Spec, described: Sequence[ParamInfo]) -> list[ParamInfo]:
    """The descriptions with what the spec says of the parameters, unless they are pinned."""
    return [info if info.is_pinned else _resolved(spec, info) for info in described]


def _resolved(spec: Spec, info: ParamInfo) -> ParamInfo:
    info = _with_slots_of_rank(spec, info)
    if spec.tensors == "as_stored":
        info = _as_stored(spec, info)
    return stated(spec.parameters, info) if spec.parameters else info


def _with_slots_of_rank(spec: Spec, info: ParamInfo) -> ParamInfo:
    """Give a bare array the role of its rank if the role of its name would change its slots.

    Saved state has the rank's slots. The spec must settle the role, as a group that selects it has.
    """
    if bare.named_role(info) != info.role or (ranked := bare.by_rank(info)).role == info.role:
        return info
    if matching_groups(spec, ranked) != matching_groups(spec, info):
        return info
    old, new = (treatment(spec, x) for x in (ranked, info))
    if old and new and declared_slots(old.rule, ranked) != declared_slots(new.rule, info):
        return ranked
    return info


def differs_as_stored(spec: Spec, info: ParamInfo) -> bool:
    return treatment(spec, stating.as_stored(info)) != treatment(spec, info)


def _as_stored(spec: Spec, info: ParamInfo) -> ParamInfo:
    """Apply `tensors: as_stored`. If that changes no number, keep the layout for checkpoints."""
    whole = stating.as_stored(info)
    return (
        whole if differs_as_stored(spec, info) else dataclasses.replace(info, doubts=whole.doubts)
    )


def changed_by_pins(spec: Spec, infos: Sequence[ParamInfo]) -> list[str]:
    """The names of the parameters whose numbers or slots would differ without their pins."""

    def effect(info: ParamInfo) -> Any:
        found = treatment(spec, info)
        parts: list[Any]
        parts = [found.rule, *own_stages(spec, info.one_slice(), found.overrides)] if found else []
        slots = (slot for part in parts for slot in declared_slots(part, info).values())
        has_factors = any(slot.shape is not None for slot in slots)
        return found, has_factors and (info.layout, info.canonical_shape)

    pairs = ((info, _resolved(spec, info.unpinned)) for info in infos if info.unpinned)
    return [pin.name for pin, free in pairs if differ(pin, free) and effect(pin) != effect(free)]


def differ(a: ParamInfo, b: ParamInfo) -> bool:
    """Whether any spec could treat two descriptions of one parameter differently."""
    fields = ("role", "axes", "canonical_shape", "stacked", "bare", "is_statistic")
    return any(getattr(a, field) != getattr(b, field) for field in fields)


def reads_whole_tensor(rule: Rule, stages: Iterable[Stage], shape: tuple[int, ...]) -> bool:
    """Run the chain on symbols to find out, so that no rule or stage has to declare it."""
    graph = Graph()
    x = graph.array(0, shape)
    # A total of anything but the elements depends on how many tensors there are.
    graph.total = lambda y: x if y.node.shape == shape else graph.sum(x)  # type: ignore[assignment, method-assign]
    k = probing.AnyScalars(("weight_decay", "shrink"), graph.scalar(0))
    try:
        for part in map(probing.plain, (rule, *stages)):
            declared = part.slots(shape)
            if part.canonical or any(slot.shape is not None for slot in declared.values()):
                return True
            own = probing.AnyScalars(probing.scalar_names(graph, part), graph.scalar(0))
            probing.arithmetic(graph, part, x, x, dict.fromkeys(declared, x), own)
            if isinstance(part, Stage):
                u = ParamUpdate(rule, {}, x, probing.AnyScalars((), x), {}, p=x, g=x, change=x)
                part.before_rule(graph, u, k)
                part.adjust_change(graph, u, k)
    except Exception:  # A user's code may fail on a symbol. Running by slice is always right.
        return True
    return graph.reads_shapes or any(n.op in (CALL, *REDUCTIONS, *VIEWS) for n in graph.nodes)


def sees_whole_tensors(rule: Rule, groups: Sequence[Group], stages: Sequence[Stage]) -> bool:
    """Whether stacks and layouts matter to a spec with these parts."""
    rules = filter(None, (rule, *(group.rule for group in groups)))
    return any(reads_whole_tensor(each, stages, (2, 2)) for each in rules)


def declared_slots(part: Rule | Stage, info: ParamInfo) -> dict[str, Slot]:
    """A rule's or stage's slots for a parameter, by their names in the state.

    A slot with its own shape is kept once for each slice.
    """
    slots = probing.slots_of(part, info.slice_shape)
    if isinstance(part, Stage):
        slots = {stored_name(part, name): slot for name, slot in slots.items()}
    elif part.has_sums:  # A rounded sum would be a rounded weight.
        slots = {name: slot._replace(kind="exact") for name, slot in slots.items()}
    if not info.stacked:
        return slots
    return {
        name: slot if slot.shape is None else slot._replace(shape=info.stack_shape + slot.shape)
        for name, slot in slots.items()
    }
