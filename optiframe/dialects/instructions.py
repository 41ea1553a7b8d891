"""Instructions that tell a person how to get a setting in a library, with code to paste."""

import importlib
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from optiframe.dialects import curves, registry
from optiframe.schedules import Schedule, nominal
from optiframe.schedules.curves import Cosine, CosineRestarts, Linear, Piecewise, Step
from optiframe.spec import Spec

_SCHEDULES = {"optax": "optax", "torch": "torch.optim.lr_scheduler"}
_MODULES = {"tensorflow_addons": "tfa.optimizers"}
_SCHEDULER = "lr_scheduler"
_STEP_IT = "step {} after each update, as its only scheduler"


class Rate(NamedTuple):
    """Code that gives an optimizer a schedule."""

    instruction: str
    function: Callable[[int], Any]
    """The rate for each count, as that code computes it."""


def rounded(value: Any) -> Any:
    """`value` with its floats rounded to the 12 digits that the code shows."""
    if isinstance(value, Mapping):
        return {key: rounded(x) for key, x in value.items()}
    if isinstance(value, (list, tuple)):
        return [*map(rounded, value)]
    return float(f"{value:.12g}") if isinstance(value, float) else value


def instruction(library: str, keywords: Mapping[str, Any], name: str | None = None) -> str:
    """The instruction to pass these keywords, and with a `name`, to change to that optimizer."""
    own = _arguments({key: x for key, x in keywords.items() if key != _SCHEDULER}, library)
    parts = []
    if name:
        parts.append(f"use {name} with {own}" if own else f"use {name}")
    elif own:
        parts.append(f"pass {own}")
    if keywords.get(_SCHEDULER):
        parts.append(_STEP_IT.format(_code(keywords[_SCHEDULER], library)))
    elif _SCHEDULER in keywords:
        parts.append("take out the scheduler")
    return ", and ".join(parts)


def _arguments(keywords: Mapping[str, Any], library: str) -> str:
    return ", ".join(f"{key}={_code(x, library)}" for key, x in keywords.items())


def _code(value: Any, library: str) -> str:
    if isinstance(value, Mapping) and (name := value.get("class_name") or value.get("name")):
        keywords = value.get("config") or {k: x for k, x in value.items() if k != "name"}
        module = value.get("module") or _SCHEDULES.get(library)
        module = _MODULES.get(str(module).partition(".")[0], module)
        arguments = ["optimizer"] if library == "torch" else []
        arguments.append(_arguments(keywords, library))
        return f"{module + '.' if module else ''}{name}({', '.join(filter(None, arguments))})"
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(_code(x, library) for x in value)}]"
    return repr(rounded(value))


def rate_as_function(library: str, schedule: Schedule) -> Rate | None:
    """Code for a schedule that the library lacks, if a short function of the count gives it."""
    if library == "torch" and (factored := _torch_factor(schedule)):
        peak, factor = factored[0], eval(factored[1])
        scheduler = _STEP_IT.format(f"{_SCHEDULES[library]}.LambdaLR(optimizer, {factored[1]})")
        return Rate(f"pass lr={rounded(peak)}, and {scheduler}", lambda n: peak * factor(n))
    if library != "optax":
        return None
    starts, parts = zip(*curves.pieces(schedule), strict=True)
    codes = [code for part in parts if (code := _optax_part(part))]
    if len(codes) < len(parts):
        return None
    joined = f"optax.join_schedules([{', '.join(codes)}], {list(starts[1:])})"
    code = joined if len(codes) > 1 else codes[0]
    return Rate(
        f"pass learning_rate={code}", eval(code, {"optax": importlib.import_module("optax")})
    )


def _torch_factor(schedule: Schedule) -> tuple[float, str] | None:
    """A rate, and the code of the function by which `LambdaLR` multiplies it."""
    if isinstance(schedule, Piecewise) and (peak := max(schedule.values)):
        factors = rounded([value / peak for value in schedule.values])
        return peak, f"lambda n: {factors}[sum(n >= x for x in {list(schedule.boundaries)})]"
    if (stairs := _stairs(schedule)) is None:
        return None
    line, period = stairs
    end = line.end / line.peak
    fall = f"n // {period} / {line.steps}"
    fall = f"{rounded(1 - end)} * ({fall})" if end else fall
    return line.peak, f"lambda n: max(1 - {fall}, {rounded(end)})"


def _optax_part(part: Schedule) -> str | None:
    """Code for one curve: a schedule of optax, which may be called with a transformed count."""
    count = None
    if stairs := _stairs(part):
        part, count = stairs[0], f"count // {stairs[1]}"
    elif isinstance(part, Cosine) and not part.hold:  # After its end the cosine runs backwards.
        count = f"abs((count + {part.steps}) % {2 * part.steps} - {part.steps})"
        part = replace(part, hold=True)
    elif isinstance(part, CosineRestarts):
        count = f"count % {part.period}"
        part = Cosine(peak=part.peak, end=part.end, steps=part.period)
    spelled = next(registry.DIALECTS["optax"].spell(part), None)
    if spelled is None:
        return None
    code = _code(spelled, "optax")
    return f"lambda count: {code}({count})" if count else code


def _stairs(schedule: Schedule) -> tuple[Linear, int] | None:
    """If the schedule falls in equal stairs, the line through them and the length of a stair."""
    if not (isinstance(schedule, Step) and schedule.mode == "additive" and schedule.gamma < 0):
        return None
    end = schedule.min or 0.0
    stairs = (end - schedule.peak) / schedule.gamma
    if stairs < 1 or not math.isclose(stairs, round(stairs), rel_tol=1e-9):
        return None
    return Linear(peak=schedule.peak, end=end, steps=round(stairs)), schedule.period


_RECIPES = {
    "torch": {
        "clip_norm": "call torch.nn.utils.clip_grad_norm_(params, {}) before each step",
        "per_tensor": "call torch.nn.utils.clip_grad_norm_(param, {}) on each param before a step",
        "clip_value": "call torch.nn.utils.clip_grad_value_(params, {}) before each step",
        "exclude": "give a param group with weight_decay=0 to just these: {}",
        "groups": "give it just the param groups that a has, each with a's settings",
        "accumulate": "step once in {} backward passes, on their mean",
    },
    "optax": {
        "clip_norm": "start the chain with optax.clip_by_global_norm({}) as its only norm clip",
        "clip_value": "put optax.clip({}) before the optimizer in the chain",
        "exclude": "pass a mask that is False for just these: {}",
        "l2": "put optax.add_decayed_weights({}) before the optimizer, as the only decay",
        "groups": "use optax.partition, with a label for each of a's groups",
        "maximize": "flip the sign of the updates, with optax.chain(tx, optax.scale(-1))",
        "accumulate": "wrap it in optax.MultiSteps(tx, {})",
        "lookahead": "wrap it in optax.lookahead(tx, {})",
    },
    "keras": {"exclude": "call exclude_from_weight_decay for just these: {}"},
}
"""How to get a setting in each library, where no keyword of the optimizer gives it."""
SPARING_VECTORS = {
    "torch": '[{"params": [p for p in params if p.ndim > 1]}, '
    '{"params": [p for p in params if p.ndim <= 1], "weight_decay": 0}]',
    "optax": "mask=lambda params: jax.tree.map(lambda x: x.ndim > 1, params)",
    "keras": "optimizer.exclude_from_weight_decay("
    "[x for x in model.trainable_variables if len(x.shape) <= 1])",
}
"""The code of the usual `exclude`, which spares each parameter that has at most one axis."""
_IN_WORDS = {("torch", "accumulate"), *((x, y) for x in _RECIPES for y in ("exclude", "groups"))}
"""The recipes that are described in words, and cannot be pasted."""
_STAGES = {
    "clip_norm": "clipping by norm",
    "clip_value": "clipping by value",
    "lookahead": "lookahead",
}


class Recipe(NamedTuple):
    text: str
    is_pasteable: bool = True
    """Whether the text has all the code that is needed."""


def recipe(library: str, key: str, wanted: Spec) -> Recipe | None:
    """The recipe that gives the library's optimizer the setting `key` of `wanted`."""
    recipes, stage = _RECIPES.get(library, {}), key.partition(".")[0]
    if stage in _STAGES and getattr(wanted, stage) is None:
        return Recipe(f"take out the {_STAGES[stage]}") if stage in recipes else None
    name, value = _recipe_for(key, wanted)
    if name not in recipes:
        return None
    if name == "exclude" and not value:
        return Recipe("decay every parameter")
    if name == "accumulate" and value == 1:
        return Recipe("update in every step")
    return Recipe(recipes[name].format(value), (library, name) not in _IN_WORDS)


def _recipe_for(key: str, wanted: Spec) -> tuple[str, object]:
    """The name of the recipe for a setting, and the value to fill in."""
    clip, decay, ahead = wanted.clip_norm, wanted.weight_decay, wanted.lookahead
    if key in ("clip_norm", "clip_norm.per_tensor") and clip:
        return "per_tensor" if clip.per_tensor else "clip_norm", nominal(clip.value)
    if key == "weight_decay.exclude" and decay:
        return "exclude", ", ".join(decay.exclude)
    if key.startswith("weight_decay") and decay and decay.mode == "l2":
        return "l2", nominal(decay.value)
    if key.startswith("lookahead") and ahead:
        reset = ", reset_state=True" if ahead.reset_state else ""
        return "lookahead", f"{ahead.period}, {ahead.step_size}{reset}"
    return key, getattr(wanted, key, None)
