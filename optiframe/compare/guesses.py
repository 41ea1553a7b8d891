"""The changes to a spec that may turn it into an optimizer which cannot be read."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator
from typing import Any, get_args

import numpy as np
from msgspec import inspect
from msgspec.structs import replace

from optiframe.backend import registry as backends
from optiframe.base.fields import fields_of, type_of
from optiframe.compare.settings import Settings, flat, selecting, variants
from optiframe.compare.trial import Trial
from optiframe.dialects import registry
from optiframe.dialects.curves import value_at
from optiframe.errors import SpecError
from optiframe.rules import RULES
from optiframe.schedules import Function, Schedule, nominal
from optiframe.schedules.composite import Product, Sequence
from optiframe.spec import Spec
from optiframe.spec.groups import family
from optiframe.spec.precision import StatePrecision

_DECAY_MODES = ("decoupled", "l2", "unscaled")
_SWITCHED = ("centralize", "cautious")
OPTIONAL = ("clip_norm", "clip_value", "adaptive_clip", "clip_update", "lookahead", *_SWITCHED)


def as_libraries_do(settings: Settings, library: str | None) -> Iterator[Settings]:
    """Edits that give the rule a library's arithmetic, its defaults, or both."""
    for usual in defaults(library, settings):
        if usual["name"] != settings["name"]:
            continue
        rule = {key: usual[key] for key in RULES[usual["name"]].__struct_fields__}
        yield {key: x for key, x in rule.items() if isinstance(x, (str, bool))}
        yield rule
        yield rule | {key: x for key, x in usual.items() if key.partition(".")[0] == "weight_decay"}
        yield from ({key: x} for key, x in rule.items())
        if settings["weight_decay"] and usual["weight_decay"]:
            yield {"weight_decay": usual["weight_decay"]}


def defaults(library: str | None, settings: Settings) -> Iterator[Settings]:
    """The default settings of each optimizer of the library that needs no loss, at this rate."""
    usual = (name for found in backends.every() for name in found.libraries[:1])
    for name in [library] if library else usual:
        for entry in registry.DIALECTS[name].entries:
            with contextlib.suppress(SpecError), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                spec = Spec({"dialect": name, "name": entry, "lr": nominal(settings["lr"])})
                if not (spec.needs_loss or spec.gradient_noise):
                    yield flat(spec)


def other_rules(settings: Settings, library: str | None) -> Iterator[Settings]:
    for usual in defaults(library, settings):
        if usual["name"] != family(settings["name"]):
            fields = ("name", *RULES[usual["name"]].__struct_fields__)
            yield (rule := {key: usual[key] for key in fields})
            if rule.get("momentum") == 0:
                yield rule | {"momentum": 0.9}


def of_the_rule(settings: Settings) -> Iterator[Settings]:
    """Edits that give an option of the rule another choice, or switch a number on or off."""
    for field in fields_of(RULES[settings["name"]]):
        value, kind = settings[field.name], type_of(field.type)
        if isinstance(value, bool):
            yield {field.name: not value}
        elif isinstance(kind, inspect.LiteralType):
            yield from ({field.name: x} for x in kind.values)
        elif isinstance(value, float) and value:
            yield {field.name: 0.0}
        elif isinstance(value, float):
            starts = (1e-8,) if "eps" in field.name else (0.1, 0.9)
            yield from ({field.name: x} for x in starts)


def of_the_chain(settings: Settings, norm: float, element: float) -> Iterator[Settings]:
    """Edits to the stages. `norm` and `element` are limits that clip about half the gradients."""
    yield from ({key: None} for key in OPTIONAL)
    yield from ({key: True} for key in _SWITCHED)
    yield {"maximize": not settings["maximize"]}
    yield from ({"precision.state": state} for state in get_args(StatePrecision))
    for per_tensor in (False, True):
        yield {"clip_norm": settings["clip_norm"] or norm, "clip_norm.per_tensor": per_tensor}
    yield {"clip_value": settings["clip_value"] or element}
    if limit := settings["clip_norm"] or settings["clip_value"]:  # The one taken for the other.
        yield {"clip_norm": limit, "clip_value": None}
        yield {"clip_value": limit, "clip_norm": None}
    yield {"clip_norm": norm}  # A limit that is never reached gives the fit no slope.
    yield {"adaptive_clip": settings["adaptive_clip"] or 0.01}
    yield from ({"lookahead": True, "lookahead.period": period} for period in (5, 6, 10))
    if settings["lookahead"]:
        yield {"lookahead.reset_state": not settings["lookahead.reset_state"]}
    if settings["weight_decay"]:
        own = RULES[settings["name"]].own_decay
        yield from ({"weight_decay.mode": mode} for mode in (*_DECAY_MODES, own) if mode)
        yield {"weight_decay.cautious": not settings.get("weight_decay.cautious")}
    if settings["groups"] or settings["layer_decay"]:
        yield {"groups": (), "layer_decay": None}
    yield from ({"lr": rate} for rate in near_rates(settings["lr"]))


def near_rates(rate: Any) -> Iterator[Any]:
    """The schedule a step ahead, a step behind, and held constant."""
    if not isinstance(rate, Schedule):
        return
    is_plain = not isinstance(rate, Function)
    yield replace(rate, offset=rate.offset + 1) if is_plain else Product(of=(rate,), offset=1)
    if rate.offset:
        yield replace(rate, offset=rate.offset - 1)
    else:
        first, second = value_at(rate, 0), value_at(rate, 1)
        for before in (first, 0.0, second, max(2 * first - second, 0.0)):  # Its value at -1.
            yield Sequence(of=(before, rate), boundaries=(1,))
    yield float(rate.nominal)


def measured(start: Settings, trial: Trial, path: np.ndarray, drift: np.ndarray) -> Settings:
    """`start` with what the steps show outright: accumulation, frozen tensors and decay.

    `drift` is the optimizer's path under gradients of 0.
    """
    infos, moves = trial.view.infos, trial.view.norms(np.diff(path, axis=0, prepend=0.0))
    pauses = np.diff(np.flatnonzero(moves.any(axis=1)))
    is_still = trial.view.trained & ~moves.any(axis=0)
    groups = [x for x in start["groups"] if x.keys() != {"match", "frozen"}]
    if is_still.any():
        groups.append({"match": selecting(is_still, infos), "frozen": True})
    edits = {
        "accumulate": int(pauses.min()) if pauses.size else start["accumulate"],
        "groups": tuple(groups),
    }
    if np.isfinite(drift).all() and not any("weight_decay" in x for x in groups):
        decays = trial.view.norms(drift).max(axis=0) > 0
        edits |= _decay(start, trial, decays, trial.view.trained & ~is_still)
    return next(variants(start, [edits]), start)


def _decay(start: Settings, trial: Trial, decays: np.ndarray, moves: np.ndarray) -> Settings:
    if not decays.any():
        return {"weight_decay": None}
    infos, spared = trial.view.infos, moves & ~decays
    # A role can stand for its tensors although some of them are frozen.
    whole = {x.role for x in itertools.compress(infos, spared)}
    whole -= {x.role for x in itertools.compress(infos, decays)}
    exclude = selecting(spared | [info.role in whole for info in infos], infos)
    mode = start.get("weight_decay.mode") or RULES[start["name"]].decay_mode or "decoupled"
    value = start["weight_decay"] or 0.01
    return {"weight_decay": value, "weight_decay.mode": mode, "weight_decay.exclude": exclude}
