"""Tensorforce's meta-optimizers, and its wrapper's keys for them, as a spec's solvers.

- `multi_step`, `subsampling_step` and `evolutionary` are the spec's, but for the random draws. A
  jump that leaves the loss equal counts for nothing in a spec, while 0.6 steps against it.
- `natural_gradient`'s rate is the limit on the divergence in 0.5, and that limit's root in 0.6.
- `optimizing_step`, `linesearch_step` and `doublecheck_step` are `line_search`, which never takes a
  step whose loss is not finite.
- `clipping_step` is `clip_update`. Around a search or several steps, it is `multi_step.max_norm`.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from optiframe.base.fields import Count, choose, invalid, read
from optiframe.dialects import curves
from optiframe.dialects.table import Data
from optiframe.errors import SpecError
from optiframe.schedules import nominal
from optiframe.spec import Spec

CONTAINERS = ("tf_optimizer", "default", "meta_optimizer_wrapper", "optimizer_wrapper")
WRAPPER_KEYS = (
    *("clipping_threshold", "multi_step", "subsampling_fraction", "optimizing_iterations"),
    *("linesearch_iterations", "doublecheck_update"),
)
_SEARCHES = ("linesearch_step", "optimizing_step")
_MODES = ("global_norm", "norm", "value")
Parameter = Callable[[Any, str], Any]
"""Reads one of Tensorforce's parameters."""


class Step(NamedTuple):
    """One meta-optimizer around the next."""

    kind: str
    keywords: Data


def _multi_step(num_steps: Any, unroll_loop: bool = False) -> Data:
    return {"multi_step": {"steps": num_steps, "schedules_count_calls": True}}


def _subsampling_step(fraction: Any) -> Data:
    return {
        "subsample": {"rows" if type(fraction) is int else "fraction": fraction, "replace": True}
    }


def _clipping_step(threshold: Any, mode: str = "global_norm") -> Data:
    return {"clip_update": {"value": threshold, "mode": choose(mode, _MODES, "mode")}}


def _linesearch_step(max_iterations: Any, backtracking_factor: Any = 0.75) -> Data:
    # Tensorforce tries the full step and one shorter step before it counts iterations.
    trials = read(max_iterations, Count, "max_iterations") + 2
    search = {"trials": trials, "factor": backtracking_factor, "accept": "best", "undo": "never"}
    return {"line_search": search}


def _doublecheck_step() -> Data:
    return {"line_search": {"trials": 1}}


def _optimizing_step(
    ls_max_iterations: Any = 10,
    ls_accept_ratio: Any = 0.9,
    ls_mode: str = "exponential",
    ls_parameter: Any = 0.5,
    ls_unroll_loop: bool = False,
) -> Data:
    if ls_mode != "exponential":
        raise invalid("ls_mode", ls_mode, "'exponential'", " A line search shrinks by a factor.")
    trials = read(ls_max_iterations, Count, "ls_max_iterations") + 1
    search = {"trials": trials, "factor": ls_parameter, "ratio": ls_accept_ratio}
    return {"line_search": search | {"accept": "ratio", "undo": "never"}}


STEPS: dict[str, Callable[..., Data]] = {
    "multi_step": _multi_step,
    "subsampling_step": _subsampling_step,
    "linesearch_step": _linesearch_step,
    "optimizing_step": _optimizing_step,
    "doublecheck_step": _doublecheck_step,
    "clipping_step": _clipping_step,
}
"""The meta-optimizers from the outside in, in the order in which a spec nests them."""


def _of_wrapper(config: Data, is_later: bool) -> list[Step]:
    """Take the wrapper's keys out of `config`, and return the steps that they stand for."""
    if isinstance(config.get("multi_step"), Mapping) and "steps" in config["multi_step"]:
        given = {key: config.pop(key, None) for key in WRAPPER_KEYS if key != "multi_step"}
    else:
        given = {key: config.pop(key, None) for key in WRAPPER_KEYS}

    def step(kind: str, key: str, keyword: str, idle: Any) -> list[Step]:
        value = given.get(key)
        is_idle = value is None or (type(value), value) == (type(idle), idle)
        return [] if is_idle else [Step(kind, {keyword: value})]

    clip = step("clipping_step", "clipping_threshold", "threshold", None)
    if not is_later and given["subsampling_fraction"] == 1:
        given["subsampling_fraction"] = None  # Only 0.6 takes a whole number for rows.
    repeats = step("multi_step", "multi_step", "num_steps", 1)
    repeats += step("subsampling_step", "subsampling_fraction", "fraction", 1.0)
    steps = clip + repeats if is_later else repeats + clip
    steps += step("linesearch_step", "linesearch_iterations", "max_iterations", 0)
    steps += step("optimizing_step", "optimizing_iterations", "ls_max_iterations", 0)
    if read(given["doublecheck_update"] or False, bool, "doublecheck_update"):
        steps.append(Step("doublecheck_step", {}))
    return steps


def unwrapped(config: Data, is_later: bool) -> tuple[Data, list[Step]]:
    """The innermost optimizer's config, and the steps around it from the outside in."""
    config, inner = dict(config), config.get("optimizer")
    if (kind := config.get("type")) in STEPS:
        if not isinstance(inner, (str, Mapping)):
            raise invalid("optimizer", inner, f"the optimizer inside {kind}")
        inside, steps = unwrapped({"optimizer": inner}, is_later)
        own = {k: x for k, x in config.items() if k not in ("type", "optimizer", "summary_labels")}
        return inside, [Step(kind, own), *steps]
    if kind in CONTAINERS:
        del config["type"]
    steps = _of_wrapper(config, is_later)
    if "type" in config or not isinstance(inner, Mapping):
        if isinstance(inner, str) and inner in STEPS:
            raise SpecError(f"optimizer: write {inner} as the type, with its optimizer inside it.")
        return config, steps
    del config["optimizer"]
    inside, further = unwrapped(dict(inner), is_later)
    if is_later and "learning_rate" in inside:
        config.pop("learning_rate", None)  # The wrapper's rate is only a default.
    return inside | config, steps + further


def solvers(steps: list[Step], parameter: Parameter, title: str, looks_ahead: bool) -> Data:
    """The spec's keys for these steps, which are listed from the outside in."""
    found: dict[str, Data] = {}
    for kind, keywords in steps:
        if kind in found:
            raise SpecError(f"{kind}: a spec has one of these, and this config has two.")
        keywords = {key: parameter(value, key) for key, value in keywords.items()}
        found[kind] = curves.call(STEPS[kind], keywords, "", f"{title}'s {kind}")
    order = [kind for kind in found if kind != "clipping_step"]
    if order != [kind for kind in STEPS if kind in order] or {*_SEARCHES} <= found.keys():
        raise SpecError(
            f"{' around '.join(order)} cannot be a spec, which has, from the outside in, several "
            "steps, a subsample, one line search and a double check."
        )
    search = next((found[kind] for kind in _SEARCHES if kind in found), None)
    if search and "doublecheck_step" in found:
        search["line_search"]["undo"] = "if_full_step_no_better"
        del found["doublecheck_step"]
    if looks_ahead and not found.keys().isdisjoint((*_SEARCHES, "doublecheck_step")):
        raise SpecError(
            "lookahead: Tensorforce would search along its pull too, and a spec does not."
        )
    data = {key: block for keys in found.values() for key, block in keys.items()}
    return _with_clip_placed(data, [*found], looks_ahead) if "clip_update" in data else data


def _with_clip_placed(data: Data, kinds: list[str], looks_ahead: bool) -> Data:
    """Keep a clip as `clip_update`, or make it the `multi_step.max_norm` of the whole call.

    `clip_update` runs before lookahead and the search, so it cannot stand for a clip around them.
    """
    at = kinds.index("clipping_step")
    outside, inside = kinds[:at], {*kinds[at + 1 :]} - {"subsampling_step"}
    if not (inside or looks_ahead):
        return data
    is_of_call = {*outside} <= {"subsampling_step"} and "optimizing_step" not in inside
    if not is_of_call or data["clip_update"]["mode"] != "global_norm":
        raise SpecError(
            "clipping_step: a spec clips each step of the rule, or the global norm of all that a "
            "call has moved, and this config does neither."
        )
    repeats = data.get("multi_step", {"steps": 1})
    max_norm = data["clip_update"]["value"]
    return data | {"multi_step": repeats | {"max_norm": max_norm}, "clip_update": None}


def wrapper_keys(spec: Spec, is_later: bool) -> Data:
    """The wrapper's keys that come nearest to a spec's solvers."""
    keys: Data = {}
    if repeats := spec.multi_step:
        keys["multi_step"] = repeats.steps
    if limit := (spec.clip_update and spec.clip_update.value) or (repeats and repeats.max_norm):
        keys["clipping_threshold"] = nominal(limit)
    if part := spec.subsample:
        keys["subsampling_fraction"] = part.rows or nominal(part.fraction or 1.0)
    if (search := spec.line_search) and search.trials > 1:
        key = "linesearch_iterations" if is_later else "optimizing_iterations"
        keys[key] = search.trials - (2 if is_later else 1)
    if search and is_later and search.undo != "never":
        keys["doublecheck_update"] = True
    return keys
