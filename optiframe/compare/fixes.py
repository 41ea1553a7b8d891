"""Words for a difference, and the change to b that closes it, in the terms of b's library.

Each fix is run before it is offered.
"""

import ast
import contextlib
import functools
import json
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import asdict, replace

from optiframe import backend
from optiframe.base.traced import holds
from optiframe.compare.horizon import first_where
from optiframe.compare.settings import (
    SLIGHT,
    Settings,
    brief,
    changed,
    differing,
    flat,
    nested,
    plain,
    spec_of,
)
from optiframe.compare.sides import Side
from optiframe.compare.trial import Bench, Runner
from optiframe.compare.views import View
from optiframe.dialects import curves, differences, instructions, outgoing, registry
from optiframe.dialects.table import Dialect
from optiframe.errors import SpecError
from optiframe.params import selects
from optiframe.rules import RULES
from optiframe.schedules import Function, Schedule, Value, nominal
from optiframe.schedules.composite import Composite
from optiframe.schedules.curves import Cosine, Linear
from optiframe.spec import Spec, chain_keys, optional, strict_yaml

_FLOAT32 = 1e-6
"""A library may compute a schedule in float32, which is exact to this share of its peak."""


class Fix(NamedTuple):
    text: str
    edits: Settings
    """What following the text does to b's settings."""
    is_pasteable: bool = True
    code: str | None = None
    """The code to paste, if `text` only describes the change."""


class Port(NamedTuple):
    """What a fix needs to know of side b."""

    settings: Settings
    library: str | None
    runner: Runner


def closing(key: str, a: Settings, b: Port, bench: Bench, until: int) -> Fix | None:
    """The first fix under which b steps as it would with a's `key`, up to the count `until`."""
    try:
        wanted = changed(b.settings, differing(b.settings, a)[key])
    except SpecError:  # It goes only together with another of the changes.
        wanted = a
    target = bench.path(wanted)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They would be about the fixes that are tried.
        for fix in _proposed(key, wanted, b, bench.trial.view, until):
            with contextlib.suppress(SpecError):
                result = changed(b.settings, fix.edits)
                is_same = _are_equal(result["lr"], wanted["lr"], until)
                if is_same and bench.agree(bench.path(result), target):
                    return fix
    return None


def fails_in_the_library(fixes: Iterable[Fix], b: Port, bench: Bench, target: Any) -> bool:
    """Whether the library's own optimizer with all the fixes misses `target`, the path of a.

    False where b is no object of a library, or where it cannot be rebuilt: that may take the
    user's model, or another version of the library.
    """
    framework = b.runner.side.framework
    if not (framework and b.library) or bench.trial.of_average:
        return False
    try:
        spec = spec_of(functools.reduce(changed, (fix.edits for fix in fixes), b.settings))
        if any(optional.selectors_of(entry) for _, entry in optional.entries(vars(spec))):
            return False
        make = functools.partial(framework.build_stock, _named(spec), b.library)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            side = Side(make if framework.runs(make) else make(None), framework)
            return not bench.agree(bench.trial.path(Runner(side, b.runner.view)), target)
    except (SpecError, ImportError):
        return False


def replacement(wanted: Settings, b: Port, bench: Bench, target: Any) -> str | None:
    """The line that gives b's framework the arithmetic of a, whose path is `target`."""
    usual = {key: x for key, x in flat(Spec("sgd")).items() if key in SLIGHT}
    text = repr(brief(wanted | usual))
    try:
        settings = flat(Spec(ast.literal_eval(text)))
    except (SpecError, ValueError, SyntaxError):  # It holds a function.
        return None
    if not bench.agree(bench.path(settings), target):
        return None
    backends = (x for x in backend.registry.every() if b.library in x.libraries)
    found = b.runner.side.framework or next(backends, None)
    return (found.call if found else "optiframe.Spec({})").format(text)


def _proposed(key: str, wanted: Settings, b: Port, view: View, until: int) -> Iterator[Fix]:
    if holds(wanted.get(key), Function):
        return
    if b.library is None:
        with contextlib.suppress(SpecError):
            yield _in_a_spec(key, wanted, b.settings)
        return
    dialect, edits = registry.DIALECTS[b.library], _edits(b.settings, wanted)
    recipe = instructions.recipe(dialect.name, key, spec_of(wanted))
    if recipe and not holds(wanted.get(key), Schedule):
        if key == "weight_decay.exclude" and _spares_the_vectors(wanted, view, b):
            yield Fix(recipe.text, edits, code=instructions.SPARING_VECTORS[dialect.name])
        yield Fix(recipe.text, edits, recipe.is_pasteable)
    rates = dict.fromkeys(_endings(wanted["lr"])) if key == "lr" else [wanted["lr"]]
    spelled = [_by_keywords(key, wanted | {"lr": x}, b.settings, dialect) for x in rates]
    if key == "lr" and isinstance(rate := wanted["lr"], Schedule) and b.runner.side.framework:
        written = (
            instructions.rate_as_function(dialect.name, rate) if rate.unit == "updates" else None
        )
        if written and _are_equal(Function(function=written.function, path=key), rate, until):
            spelled.append(Fix(written.instruction, edits))
    yield from sorted(filter(None, spelled), key=lambda fix: len(fix.text))


def _spares_the_vectors(wanted: Settings, view: View, b: Port) -> bool:
    """Whether the decay spares just the tensors that have at most one axis in b's layout."""
    own, selectors = b.runner.view, wanted["weight_decay.exclude"]
    spared = [any(selects(x, info) for x in selectors) for info in view.all_named().infos]
    are_vectors = np.array([len(info.shape) <= 1 for info in own.infos])
    return bool((own.flags_from(view, spared) == are_vectors)[own.trained].all())


def _by_keywords(key: str, wanted: Settings, b: Settings, dialect: Dialect) -> Fix | None:
    if holds(b["lr"], Function):  # No config holds a function, and any schedule has its effects.
        stand_in = {"lr": Linear(peak=nominal(b["lr"]), steps=2)}
        b, wanted = b | stand_in, wanted if key == "lr" else wanted | stand_in
    try:
        old, new = (outgoing.translate(_named(spec_of(x)), dialect) for x in (b, wanted))
    except SpecError:
        return None
    lacked, lacks = ({reason.partition(":")[0] for reason in x.lacks} for x in (old, new))
    if key in lacks or lacks - lacked:
        return None
    before, after = (dialect.flatten(instructions.rounded(x.config)) for x in (old, new))
    keywords = {k: x for k, x in after.items() if before.get(k) != x}
    name = keywords.pop("name", None)
    if name is None:
        keywords |= {k: _off(dialect, after["name"], k) for k in before.keys() - after.keys()}
    known = {dialect.rate_key, *dialect.entries[after["name"]].keys}
    if key == "lr" and "lr" in lacked:  # b has a schedule that its nearest config leaves out.
        rate_keys = (dialect.rate_key, *known & {"lr_scheduler"})
        keywords = {k: after.get(k) for k in rate_keys} | keywords
    if any(k in chain_keys() and k not in known for k in keywords):  # It stands for a wrapper.
        return Fix(f"make its {key} {shown(key, wanted)}", _edits(b, wanted), False)
    if not (keywords or name):
        return None
    try:
        configs = before, after if name else before | keywords
        was, becomes = (flat(Spec({"dialect": dialect.name, **x})) for x in configs)
    except SpecError:
        return None
    edits = _edits(was, becomes) | ({"lr": becomes["lr"]} if key == "lr" else {})
    if becomes["weight_decay"] and wanted["weight_decay"]:  # A mask is no part of a config.
        edits["weight_decay.exclude"] = wanted["weight_decay.exclude"]
    return Fix(instructions.instruction(dialect.name, keywords, name), edits)


def _in_a_spec(key: str, wanted: Settings, b: Settings) -> Fix:
    """The fix for a side that is a spec. It includes the options that must go with the key."""
    values = {key: wanted[key]}
    if key == "name":
        bare = changed(b, values)
        options = RULES[wanted["name"]].__struct_fields__
        values |= {x: wanted[x] for x in options if bare[x] != wanted[x]}
    elif len(differing(b, wanted).get(key, ())) > 1:
        values[key] = brief(wanted).get(key, wanted[key])
    texts = {name: as_yaml(plain(x)) for name, x in values.items()}
    typed = {name: strict_yaml.loads(f"x: {text}".encode())["x"] for name, text in texts.items()}
    result = flat(Spec(nested(b) | typed)) if isinstance(values[key], dict) else changed(b, typed)
    return Fix("set " + ", ".join(f"{name} to {x}" for name, x in texts.items()), _edits(b, result))


def _edits(old: Settings, new: Settings) -> Settings:
    return {path: x for edits in differing(old, new).values() for path, x in edits.items()}


def _endings(rate: Value) -> Iterator[Value]:
    """The rate, and those that differ only after a cosine's end, where libraries differ."""

    def holding(value: Value, hold: bool) -> Value:
        if isinstance(value, Composite):
            return replace(value, of=tuple(holding(part, hold) for part in value.of))
        if isinstance(value, Cosine) and not value.restart:
            return replace(value, hold=hold)
        return value

    yield from (rate, holding(rate, True), holding(rate, False))


def _are_equal(a: Value, b: Value, until: int) -> bool:
    small = _FLOAT32 * nominal(b)

    def differ(n: int) -> bool:
        return abs(curves.value_at(a, n) - curves.value_at(b, n)) > small

    return a == b or first_where(differ, 0, until) == until


def _named(spec: Spec) -> Spec:
    """Libraries call Adam with decoupled decay AdamW."""
    if spec.name == "adam" and spec.weight_decay and spec.weight_decay.mode == "decoupled":
        return outgoing.changed(spec, rule=RULES["adamw"](**asdict(spec.rule)))
    return spec


def _off(dialect: Dialect, name: str, keyword: str) -> Any:
    """The value that a config means by leaving the keyword out."""
    return getattr(dialect.entries[name].keys.get(keyword), "default", None)


class Words(NamedTuple):
    difference: str
    remedy: str | None = None
    """What makes b's schedule a's, if a shift or a factor does."""
    is_shift: bool = False


def in_words(key: str, a: Settings, b: Settings, updates: Sequence[int]) -> Words:
    """Describes how `key` differs. `updates` are the counts at which the two sides were run."""
    units = {x[key].unit for x in (a, b) if isinstance(x.get(key), Schedule)}
    if key == "lr" and len(units) == 1:
        return _of_rates(a[key], b[key], updates)
    return Words(f"{shown(key, a)} in a, {shown(key, b)} in b")


def shown(key: str, settings: Settings) -> str:
    value = settings[key]
    if value is None or value == ():
        return "none"
    text = as_yaml(plain(nested(settings)[key] if value is True and "." not in key else value), 6)
    if key == "weight_decay" and (exclude := settings["weight_decay.exclude"]):
        return f"{text} ({settings['weight_decay.mode']}, sparing {', '.join(exclude)})"
    if key == "weight_decay":
        return f"{text} ({settings['weight_decay.mode']})"
    if key == "clip_norm" and settings["clip_norm.per_tensor"]:
        return f"{text} (per tensor)"
    meaning = differences.MEANINGS.get((key, value)) if isinstance(value, (str, bool)) else None
    return f"{text} ({meaning})" if meaning else text


def as_yaml(value: Any, digits: int = 12) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {as_yaml(x, digits)}" for key, x in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(as_yaml(x, digits) for x in value)}]"
    if isinstance(value, float):
        return f"{value:.{digits}g}"
    is_word = isinstance(value, str) and re.fullmatch(r"[A-Za-z_][\w./]*", value)
    return value if is_word else json.dumps(value)


def _of_rates(a: Value, b: Value, updates: Sequence[int]) -> Words:
    ours, theirs = ({n: curves.value_at(x, n) for n in updates} for x in (a, b))
    small = 1e-5 * max(*ours.values(), *theirs.values())
    followed = [n for n in updates if n + 1 in ours]
    both_move = all(max(x.values()) - min(x.values()) > small for x in (ours, theirs))

    def is_ahead(first: dict[int, float], second: dict[int, float]) -> bool:
        gaps = [abs(first[n] - second[n + 1]) for n in followed]
        return both_move and len(gaps) > 1 and max(gaps) <= small

    def are_apart(n: int) -> bool:
        return not math.isclose(ours[n], theirs[n], rel_tol=1e-7)

    apart = [*filter(are_apart, updates)] or [updates[-1]]
    factor = sum(ours.values()) / (sum(theirs.values()) or math.inf)
    if max(abs(ours[n] - theirs[n]) for n in updates) > small:
        if is_ahead(theirs, ours):
            remedy = "read the schedule one step earlier, at n - 1"
            return Words("b's schedule is one step ahead of a's", remedy, is_shift=True)
        if is_ahead(ours, theirs):
            remedy = "read the schedule one step later, at n + 1"
            return Words("b's schedule is one step behind a's", remedy, is_shift=True)
        is_scaled = all(abs(factor * theirs[n] - ours[n]) <= small for n in ours)
        if is_scaled and factor and abs(factor - 1) > 1e-3 and len(ours) > 1:
            remedy = f"multiply the rate by {factor:.7g}"
            return Words(f"b's rate is {1 / factor:.4g} times a's", remedy)
    counts = sorted({apart[0], apart[len(apart) // 2], apart[-1]})
    unit = next(x.unit for x in (a, b) if isinstance(x, Schedule)).removesuffix("s")
    firsts: dict[str, int] = {}
    for n in counts:
        firsts.setdefault(" and ".join(apart_numbers(ours[n], theirs[n])), n)
    listed = (f"{rates} in {unit} {n + 1}" for rates, n in firsts.items())
    return Words(f"a's and b's rates are {', '.join(listed)}")


def apart_numbers(a: float, b: float) -> tuple[str, str]:
    """Both numbers, printed with enough digits to tell them apart."""
    digits = next((n for n in range(6, 12) if f"{a:.{n}g}" != f"{b:.{n}g}"), 12)
    return f"{a:.{digits}g}", f"{b:.{digits}g}"
