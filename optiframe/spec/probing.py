"""Finds out how a rule or stage uses its settings, by running it with symbols for them.

A setting moves if it is scheduled, traced or written during the run. One that a method branches on,
or hands to `math`, must stay a Python number. A spec tries two sample parameters, and a plan then
tries its own, since a method may tell parameters apart by their names or shapes.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from optiframe.base.fields import SettingError, join
from optiframe.base.ops import NUMPY, Array, Ops
from optiframe.base.traced import Traced, holds
from optiframe.compiler.graph import Symbol, Unrecordable
from optiframe.compiler.probe import NeedsValue, Probe
from optiframe.compiler.uniform import Run
from optiframe.errors import MethodError
from optiframe.params import ParamInfo
from optiframe.rules import Rule, Scalars, Slot, Slots
from optiframe.rules.base import EstimatingRule
from optiframe.schedules import Schedule
from optiframe.schedules.blocks import Real, reals, stand_in, with_reals
from optiframe.stages.base import Stage, defines, is_like_a_rule

Part = Any
"""A rule or a stage."""

DECOMPOSING = frozenset(("eigh", "svd", "solve", "orthonormal", "cond"))

_SAMPLES = ParamInfo.of_layer("w", (3, 2), "kernel"), ParamInfo.of_layer("b", (3,), "bias")
_STARTS = "it only says where a slot starts"
_FIXED: dict[Any, dict[str, str]] = {}


class Use(NamedTuple):
    """What the methods of a rule or stage do for some parameters."""

    fixed: dict[str, str] = {}  # noqa: RUF012  Never changed.
    """The real-valued fields that cannot move, each with the reason."""
    passed_on: tuple[Real, ...] = ()
    """The settings that can move, and that the arithmetic on arrays reads from `self`."""
    records: bool = True
    """Whether the arithmetic keeps to the array interface."""
    calls: frozenset[str] = frozenset()
    """The names of the graph's calls, and "total" if it asks for one."""
    works_in_place: bool = False
    """Whether it applies an operator such as `+=` to an array that it was handed."""
    wrapped: frozenset[str] = frozenset()
    """The names of the methods that need `compiler.uniform` to mean the same everywhere."""


class _Failure(NamedTuple):
    reason: str
    is_mistake: bool = False
    """Whether it would fail on any framework. Otherwise it may be written for just one."""


def name_of(part: Part) -> str:
    return str(part.name if isinstance(part, Rule) else part.key)


def tells_apart(part: Part) -> bool:
    """Whether it has a `for_param`."""
    return type(part).for_param not in (Rule.for_param, Stage.for_param)


def adapted(part: Part, info: ParamInfo) -> Part:
    """`part.for_param(info)`, checked. Where that computes with a schedule, it gets a number."""
    try:
        if (own := part.for_param(info)) is part:
            return part
    except TypeError:
        if not holds(part, (Schedule, Traced)):
            raise
        own = plain(part).for_param(info)
    if isinstance(part, Rule):
        is_right, wanted = isinstance(own, Rule), "a rule"
    else:
        is_right = own is None or (isinstance(own, Stage) and getattr(own, "key", 0) == part.key)
        wanted = f"None, or a stage of the class {type(part).__name__} or a subclass"
    if not is_right:
        raise MethodError(
            f"{name_of(part)}.for_param returned {own!r} for {info.name}. Return {wanted}, such "
            "as self."
        )
    return own


def slots_of(part: Part, shape: tuple[int, ...]) -> dict[str, Slot]:
    """`part.slots(shape)`, checked."""
    slots = part.slots(shape)
    if not (isinstance(slots, dict) and all(isinstance(x, Slot) for x in slots.values())):
        raise MethodError(
            f"{name_of(part)}.slots returned {slots!r}. Return a dict of names and optiframe.Slot, "
            'such as {"m": Slot()}.'
        )
    for name, slot in slots.items():
        is_word = isinstance(slot.start, str)
        if type(slot.start) is tuple:
            problem = "starts from a tuple. Write Slot(shape=...) to give a shape"
        elif is_word and (slot.start not in ("param", "places") or slot.shape is not None):
            problem = 'must start from a number, or from "param" and then have no shape of its own'
        elif not (slot.shape is None or type(slot.shape) is tuple):
            problem = f"has the shape {slot.shape!r}. Give a tuple, or None for the parameter's"
        elif slot.kind not in (None, "signed", "positive", "exact"):
            problem = f'has the kind {slot.kind!r}. Give "signed", "positive" or "exact"'
        elif slot.kind in ("signed", "positive") and (is_word or slot.pulls):
            problem = f"holds weights or places, which must stay exact, so it cannot be {slot.kind}"
        else:
            continue
        raise MethodError(f"{name_of(part)}.slots: the slot {name!r} {problem}.")
    return slots


def symbolic(part: Part, fields: Collection[str]) -> Part:
    """A copy with symbols in these fields. Results of `for_param` that are equal then stay so."""
    graph = Probe()
    chosen = (real for real in reals(part) if real.field in fields)
    return with_reals(plain(part), ((real, graph.scalar(real.name)) for real in chosen))


def fixed(part: Any) -> dict[str, str]:
    """The real-valued fields of a block that cannot move for any model, each with the reason."""
    if not (isinstance(part, Rule) or (isinstance(part, Stage) and is_like_a_rule(part))):
        return {}
    if (found := _FIXED.get(part)) is None:
        found = _fixed(part)
        if len(_FIXED) >= 1024:
            _FIXED.clear()
        if not holds(part, Traced):  # The cache would keep the tracers alive.
            _FIXED[part] = found
    return found


def _fixed(part: Part) -> dict[str, str]:
    found = dict.fromkeys(getattr(part, "start_options", ()), _STARTS)
    part = plain(part)
    if not (moving := {real.field for real in reals(part)} - found.keys()):
        return found
    results = [_culprits(part, moving, info) for info in _SAMPLES]
    failures = [x for x in results if isinstance(x, _Failure)]
    if len(failures) == len(results) and not any(x.is_mistake for x in failures):
        return dict.fromkeys(moving, failures[0].reason) | found
    return {field: why for x in results if isinstance(x, dict) for field, why in x.items()} | found


def require_movable(part: Part, path: str) -> None:
    """Refuse a schedule or a traced value in a field that cannot move."""
    if not holds(part, (Schedule, Traced)):
        return
    for key in part.__struct_fields__:
        value = getattr(part, key)
        is_allowed = key in getattr(part, "start_options", ()) and isinstance(value, Traced)
        if holds(value, (Schedule, Traced)) and not is_allowed and (why := fixed(part).get(key)):
            raise SettingError(join(path, key), f"must be a plain number, since {why}.")


def use(part: Part, infos: Sequence[ParamInfo]) -> Use:
    """How a rule or stage of the spec treats these parameters or slices."""
    found, part = dict(fixed(part)), plain(part)
    fields = {real.field for real in reals(part)}
    for info in infos:
        culprits = _culprits(part, fields - found.keys(), info)
        if isinstance(culprits, _Failure):
            culprits = dict.fromkeys(fields - found.keys(), culprits.reason)
        found |= {field: f"{why} for {info.name}" for field, why in culprits.items()}
    attempts = [_attempt(part, fields - found.keys(), info) for info in infos]
    uses = [Use(records=False) if isinstance(x, _Failure) else x for x in attempts]
    moving = frozenset(fields - found.keys())
    blank = _blank(part, moving)
    is_alike = not tells_apart(part) and _run(blank, moving, _SAMPLES[0]).is_for_any_shape
    needs = [_needs(blank, moving, info) for info in (_SAMPLES[:1] if is_alike else infos)]
    return Use(
        found,
        tuple({real.name: real for x in uses for real in x.passed_on}.values()),
        all(x.records for x in uses),
        frozenset().union(*(x.calls for x in uses)),
        any(x.works_in_place for x in (*uses, *needs)),
        frozenset().union(*(x.wrapped for x in needs)),
    )


def asks_for_totals(part: Part) -> bool:
    """Whether it calls `xp.total` for one of the sample parameters."""
    return "total" in use(part, _SAMPLES).calls


def plain(part: Part) -> Part:
    """The part with a number in place of each schedule or traced value."""
    if not holds(part, (Schedule, Traced)):
        return part
    return with_reals(part, ((real, stand_in(real.of(part))) for real in reals(part)))


def _culprits(part: Part, fields: set[str], info: ParamInfo) -> dict[str, str] | _Failure:
    """Those of the fields that cannot be symbols, or the failure if no field is the cause."""
    if not isinstance(together := _attempt(part, fields, info), _Failure):
        return {}
    if isinstance(without := _attempt(part, (), info), _Failure):
        return without
    alone = {field: _attempt(part, [field], info) for field in sorted(fields)}
    found = {field: x.reason for field, x in alone.items() if isinstance(x, _Failure)}
    if isinstance(_attempt(part, fields - found.keys(), info), _Failure):
        return dict.fromkeys(fields, together.reason)
    return found


def _attempt(part: Part, fields: Iterable[str], info: ParamInfo) -> Use | _Failure:
    """Run the methods with symbols in these fields. Specs that differ only there share the run."""
    fields = frozenset(fields)
    blank = _blank(part, fields)
    if not tells_apart(part):
        shared = _run(blank, fields, _SAMPLES[0])
        if shared.is_for_any_shape:
            return shared.result
    return _run(blank, fields, info).result


def _blank(part: Part, fields: frozenset[str]) -> Part:
    return with_reals(part, ((real, 0.5) for real in reals(part) if real.field in fields))


class _Run(NamedTuple):
    result: Use | _Failure
    is_for_any_shape: bool = False


@functools.lru_cache(2048)
def _run(blank: Part, fields: frozenset[str], info: ParamInfo) -> _Run:
    reason, graph = f"{name_of(blank)} needs it as a Python number", Probe()
    chosen = [real for real in reals(blank) if real.field in fields]
    try:
        part = with_reals(blank, ((x, graph.scalar(x.name)) for x in chosen)).for_param(info)
        if part is None:
            return _Run(Use())
        declared = slots_of(part, info.canonical_shape)
        if any(isinstance(slot.start, Symbol) for slot in declared.values()):
            return _Run(_Failure(_STARTS))
        names = scalar_names(graph, part)
    except Exception:  # A user's code may raise anything for a symbol.
        return _Run(_Failure(reason, is_mistake=True))

    # New symbols for the settings tell the arithmetic's own reads from those of `scalars`.
    moving = [real for real in reals(part) if isinstance(real.of(part), Symbol)]
    own = [graph.scalar(("self", real.name)) for real in moving]
    part, start = with_reals(part, zip(moving, own, strict=True)), len(graph.nodes)
    shape = info.canonical_shape if part.canonical else info.shape
    shapes = {name: shape if x.shape is None else x.shape for name, x in declared.items()}

    def run(method: Callable[..., Any], xp: Ops, array: Callable[..., Array], x: Array) -> Any:
        s = {name: array(("slot", name), each) for name, each in shapes.items()}
        return method(xp, part, array("p", shape), array("g", shape), s, AnyScalars(names, x))

    def on_numpy(method: Callable[..., Any]) -> Any:
        with np.errstate(all="ignore"):  # This passes only if `scalars` alone reads the settings.
            return run(method, trial, lambda _, shape: np.ones(shape, np.float32), 0.5)

    records, read, trial = True, set[int](), Trial()
    for method in (_in_a_step, _evaluation):
        try:
            results = run(method, graph, graph.array, graph.scalar("k"))
        except NeedsValue:
            return _Run(_Failure(reason, is_mistake=True))
        except Exception as error:
            records = records and method is _evaluation
            try:
                results = on_numpy(method)
            except Exception:
                return _Run(_Failure(reason, not isinstance(error, (Unrecordable, TypeError))))
        if method is _in_a_step:
            read = {n for node in graph.nodes[start:] for n in node.operands} | _numbers(results)
            calls = frozenset(name for name, _ in graph.calls) | graph.totals | trial.calls
    passed_on = tuple(real for real, x in zip(moving, own, strict=True) if x.number in read)
    found = Use({}, passed_on, records, calls, graph.works_in_place)
    return _Run(found, records and not graph.reads_shapes and _has_one_kind_of_slots(part))


_ARRAYS = {"update": 2, "totals": 2, "gradient": 2, "change": 3, "evaluation": 1, "scalars": 0}
"""The methods that compute, with the number of arrays of the parameter's shape that each takes."""


@functools.lru_cache(2048)
def _needs(blank: Part, fields: frozenset[str], info: ParamInfo) -> Use:
    """Find `wrapped` and `works_in_place`, by running each method on wrapped arrays."""
    try:
        part = symbolic(blank, fields).for_param(info)
        declared, names = part.slots(info.canonical_shape), scalar_names(Probe(), part)
    except Exception:  # It leaves the parameter out, or has a mistake that a step will report.
        return Use()
    moving = [real for real in reals(part) if isinstance(real.of(part), Symbol)]
    shape = info.canonical_shape if part.canonical else info.shape
    shapes = {name: shape if x.shape is None else x.shape for name, x in declared.items()}

    def call(method: str, run: Run, array: Callable[..., Array]) -> None:
        def new(shape: tuple[int, ...]) -> Array:
            return run.wrapped(array(shape))

        each = (2,) if method == "scalars" else ()  # Python cannot branch on a vector.
        function = getattr(with_reals(part, ((real, new(each)) for real in moving)), method)
        if method == "scalars":
            k = function(run.xp, new(each), new(each), AnyScalars((), new(each)))
            run.unwrapped([k[name] for name in part.carried])
            return
        arrays = [new(shape) for _ in range(_ARRAYS[method])]
        rest = [] if method == "evaluation" else [AnyScalars(names, new(()))]
        run.unwrapped(function(run.xp, *arrays, {n: new(x) for n, x in shapes.items()}, *rest))

    wrapped, works_in_place = set(), False
    base = Rule if isinstance(part, Rule) else Stage
    for method in _ARRAYS:
        if getattr(type(part), method, None) in (None, getattr(base, method, None)):
            continue
        for xp in [Trial()] if method == "scalars" else [Probe(), Trial()]:
            array = functools.partial(xp.array, 0) if isinstance(xp, Probe) else _ones
            run = Run(method, xp, None if method == "scalars" else array(()))
            try:
                with np.errstate(all="ignore"):
                    call(method, run, array)
            except MethodError:
                wrapped.add(method)  # The step's own trial then reports it.
            except Exception:  # Code for one framework needs that framework's own arrays.
                works_in_place |= run.works_in_place
                if run.adds_masks and method != "scalars":
                    wrapped.add(method)
                continue
            if run.converts:
                wrapped.add(method)
            break
    return Use(works_in_place=works_in_place, wrapped=frozenset(wrapped))


def _ones(shape: tuple[int, ...]) -> Array:
    return np.ones(shape, np.float32)


def _has_one_kind_of_slots(part: Part) -> bool:
    """Whether `slots` leaves its argument alone."""
    try:
        return all(slot.shape is None for slot in part.slots(_Untouchable()).values())
    except Exception:
        return False


class _Untouchable:
    """Stands for a shape. It has no length and no items, and cannot be compared or tested."""

    def __eq__(self, other: object) -> bool:
        raise TypeError

    def __bool__(self) -> bool:
        raise TypeError


class Trial(Ops):
    """NumPy, for trying arithmetic that cannot be recorded. It notes the calls that `Use` has."""

    def __init__(self) -> None:
        self.calls: set[str] = set()
        for name in DECOMPOSING:
            setattr(self, name, functools.partial(self._noted, name))

    def _noted(self, name: str, *args: Any) -> Any:
        self.calls.add(name)
        if name == "solve":  # A trial's matrices of ones are singular.
            return args[1]
        return getattr(Ops, name)(self, *args)

    def total(self, x: Array) -> Array:
        self.calls.add("total")
        return np.float32(1)


class AnyScalars(dict[str, Array]):
    """A `k` that answers every name with the same value, since stages add names of their own."""

    def __init__(self, names: Iterable[str], value: Array) -> None:
        super().__init__(dict.fromkeys(names, value))
        self._value = value

    def __missing__(self, name: str) -> Array:
        return self._value


def scalar_names(xp: Ops, part: Part) -> list[str]:
    estimates = part.estimates() if isinstance(part, EstimatingRule) else {}
    names = [*part.scalars(xp, 1.0, 0.5, part.carried | estimates)]
    return [*names, *part.periodic_scalars(NUMPY, 0)] if isinstance(part, Rule) else names


def arithmetic(xp: Ops, part: Part, p: Array, g: Array, s: Slots, k: Scalars) -> Any:
    """Call a rule's `update`, or a stage's `gradient` and `change`."""
    if isinstance(part, Stage):
        first = defines(part, "gradient") and part.gradient(xp, p, g, dict(s), k)
        return first, defines(part, "change") and part.change(xp, p, g, g, s, k)
    return part.update(xp, p, g, s, k)


def _in_a_step(xp: Ops, part: Part, p: Array, g: Array, s: Slots, k: Scalars) -> Any:
    shares = isinstance(part, EstimatingRule) and part.totals(xp, p, g, dict(s), k)
    return shares, arithmetic(xp, part, p, g, s, k)


def _evaluation(xp: Ops, part: Part, p: Array, g: Array, s: Slots, k: Scalars) -> Any:
    return isinstance(part, Rule) and part.evaluation(xp, p, s)


def _numbers(results: Any) -> set[int]:
    """The nodes of the symbols in what a method has returned."""
    if isinstance(results, (tuple, list, dict)):
        items = results.values() if isinstance(results, dict) else results
        return set().union(*map(_numbers, items))
    return {results.number} if isinstance(results, Symbol) else set()
