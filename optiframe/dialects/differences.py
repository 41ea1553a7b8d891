"""Where two specs' arithmetic differs, in words for a person who ports by hand."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from optiframe.base.fields import Options, to_data
from optiframe.base.ops import NUMPY
from optiframe.base.traced import holds
from optiframe.dialects import curves
from optiframe.rules.base import EstimatingRule
from optiframe.rules.muon import Muon
from optiframe.schedules import Function, Schedule, Value
from optiframe.solvers import MultiStep
from optiframe.solvers.lbfgs import usual_max_eval
from optiframe.spec import Spec, optional
from optiframe.spec.spec import stage_of
from optiframe.stages.average import MovingAverage

_FINALIZE = "moving_average.overwrite_on_finalize"

MEANINGS: dict[tuple[str, Any], str] = {
    ("eps_mode", "outside"): "epsilon is added to the finished denominator",
    ("eps_mode", "raw"): "epsilon is added before bias correction, so it is larger early on",
    ("eps_mode", "inside"): "epsilon goes inside the root or the maximum",
    ("amsgrad_mode", "raw"): "the maximum is taken before bias correction",
    ("amsgrad_mode", "corrected"): "the maximum is taken after bias correction",
    ("lr_in_momentum", True): "the rate is folded into the momentum buffer",
    ("lr_in_momentum", False): "the rate multiplies the momentum buffer",
    ("constant_momentum", True): "the momentum is beta 1 throughout",
    ("constant_momentum", False): "the momentum warms up",
    ("change_weight", "beta"): "the gradient's change counts with beta 2",
    ("change_weight", "complement"): "the gradient's change counts with 1 - beta 2",
    ("delayed", True): "each move is made one update late",
    ("weight_decay.mode", "l2"): "the decay is added to the gradient",
    ("weight_decay.mode", "decoupled"): "weights shrink by the rate times the decay",
    ("weight_decay.mode", "unscaled"): "weights shrink by the decay, whatever the rate",
    ("weight_decay.mode", "in_trust_ratio"): "the decay is inside the trust ratio",
    ("weight_decay.mode", "in_momentum"): "the decay joins the scaled gradient in the momentum",
    ("moving_average.init", "params"): "it starts from the initial weights",
    ("moving_average.init", "first"): "it starts from the weights after the first update",
    ("moving_average.init", "zero"): "it starts from zero",
    (_FINALIZE, True): "Keras's fit ends by putting the average into the model",
    ("moving_average.buffers", True): "batch norm's statistics and other buffers are averaged too",
}


class Difference(NamedTuple):
    """A setting of the wanted spec, and what a library does in its place."""

    path: str
    wanted: Any
    got: Any
    harmless: str = ""
    """The condition under which the updates are equal all the same, if it holds."""

    def describe(self, library: str) -> str:
        if isinstance(self.wanted, Function):
            return f"{self.path}: a Python callable is not one of the schedules of {library}"
        if isinstance(self.wanted, Schedule):
            unit = "" if self.wanted.unit == "updates" else f" over {self.wanted.unit}"
            return f"{self.path}: {library} has no equal of this {self.wanted.kind} schedule{unit}"
        if holds(self.wanted, Schedule):
            return f"{self.path}: {library} cannot schedule it"
        if self.got is None:
            return f"{self.path}: {library} has none{_ADVICE.get(self.path, '')}"
        text = (
            f"{self.path}: {self._show(self.wanted)} here, but {self._show(self.got)} in {library}"
        )
        if self.harmless:
            return f"{text}; the updates are equal {self.harmless}"
        if self.path in ("clip_norm.eps", "on_nonfinite"):  # These differences are slight.
            return f"{text}; set it to {self.got} in the spec to accept that"
        return text

    def _show(self, value: Any) -> str:
        if isinstance(value, Schedule):
            return f"a {value.kind} schedule"
        shown = "off" if value is None else str(to_data(value))
        shown = shown.lower() if isinstance(value, bool) else shown
        meaning = MEANINGS.get((self.path, value))
        return f"{shown} ({meaning})" if meaning else shown


_ADVICE = {
    "groups": " in a config; to_stock makes them for torch, optax and Addons, given the parameters",
    "layer_decay": " in a config; to_stock makes groups for torch, optax and Addons, given the "
    "parameters",
    "weight_decay.exclude": " of this form in its config; given the model, "
    "to_stock applies it for torch, Keras and optax",
    "parameters": " with stacked axes or outputs",
    "accumulate": " that counts as a spec does, beside the other settings",
    "precision.state": " that rounds as a spec does; set it to float32 to export the rest",
    "moving_average": " that can be part of this optimizer",
}


def between(wanted: Spec, got: Spec) -> list[Difference]:
    wanted, got = optional.ignored(wanted), optional.ignored(got)
    found = [
        *_rule(wanted, got),
        *_fields("", {"lr": wanted.lr}, {"lr": got.lr}),
        *_decay(wanted, got),
    ]
    for key in dict.fromkeys(stage.key for stage in (*wanted.stages(), *got.stages())):
        a, b = getattr(wanted, key, None), getattr(got, key, None)
        if key == "weight_decay":
            continue
        if isinstance(a, Options) and isinstance(b, Options) and not isinstance(a, Schedule):
            found += [
                x._replace(harmless="until a fit of Keras's ends") if x.path == _FINALIZE else x
                for x in _fields(f"{key}.", _settings(a), _settings(b))
            ]
        elif stage_of(key, b) is None:
            found.append(Difference(key, True, None))
        else:
            found += _fields("", {key: a}, {key: b})
    counts = (x.multi_step and x.multi_step.schedules_count_calls for x in (wanted, got))
    if len({*map(bool, counts)}) > 1 and any(x.unit == "updates" for _, x in wanted.schedules()):
        found.append(Difference("multi_step.schedules_count_calls", False, True))
    if wanted.groups != got.groups:
        found.append(Difference("groups", bool(wanted.groups) or None, bool(got.groups) or None))
    if wanted.layer_decay != got.layer_decay:
        found.append(Difference("layer_decay", True, None))
    if wanted.count != got.count and _reads_count(wanted):
        harmless = "while every parameter has a gradient in every update"
        found.append(Difference("count", wanted.count, got.count, harmless))
    if (weights := wanted.precision.weights) != got.precision.weights:
        harmless = "for parameters of float32 or float64"
        found.append(Difference("precision.weights", weights, got.precision.weights, harmless))
    if wanted.precision.state != "float32":  # Even if `got` has it, the library rounds otherwise.
        found.append(Difference("precision.state", wanted.precision.state, None))
    found += _tensors(wanted, got)
    stops = got.on_nonfinite == "raise"
    if wanted.on_nonfinite != (stock := "raise" if stops else "ignore"):
        harmless = "" if wanted.on_nonfinite == "raise" else "while the gradients are finite"
        found.append(Difference("on_nonfinite", wanted.on_nonfinite, stock, harmless))
    return found


def _tensors(wanted: Spec, got: Spec) -> Iterator[Difference]:
    if wanted.tensors == got.tensors or got.tensors != "as_stored":
        return
    if any(x.stacked or x.outputs for x in wanted.parameters):
        yield Difference("parameters", True, None)
    harmless = "for parameters that are not stacked, fused or split into heads"
    yield Difference("tensors", wanted.tensors, got.tensors, harmless)


def _reads_count(spec: Spec) -> bool:
    """Whether a parameter that joins late gets other numbers under the two ways to count."""
    rule = curves.settled(spec.rule)
    carried = rule.carried | (rule.estimates() if isinstance(rule, EstimatingRule) else {})
    first, later = (rule.scalars(NUMPY, t, 1.0, carried) for t in (1.0, 1e6))
    return bool(
        first != later or rule.carried or spec.moving_average or spec.groups or spec.gradient_noise
    )


def _settings(block: Any) -> dict[str, Any]:
    settings = {name: getattr(block, name) for name in block.__struct_fields__}
    if isinstance(block, MovingAverage):
        settings["buffers"] = bool(block.buffers)
    if isinstance(block, MovingAverage) and block.every == 1:
        del settings["from_start"]
    if isinstance(block, Muon) and not block.has_one_triple:
        settings["ns_coefficients"] = block.triples()
    if isinstance(block, MultiStep):
        del settings["schedules_count_calls"]  # `between` checks it if there is a schedule.
    if isinstance(block, MovingAverage) and (block.start_step or block.init == "first"):
        settings["init"] = "first"  # A start step overwrites whatever the average began with.
        if not (block.dynamic_decay or block.equal_weight):
            settings["start_step"] = max(block.start_step, 1)
    return settings


def equal(a: Any, b: Any) -> bool:
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=1e-12)
    if isinstance(a, (Schedule, float)) and isinstance(b, (Schedule, float)):
        return curves.same(a, b)
    return bool(a == b)


def _fields(prefix: str, wanted: dict[str, Any], got: dict[str, Any]) -> Iterator[Difference]:
    for name, value in wanted.items():
        if not equal(value, got.get(name)):
            yield Difference(prefix + name, value, got.get(name))


def _rule(wanted: Spec, got: Spec) -> Iterator[Difference]:
    a, b = _settings(wanted.rule), _settings(got.rule)
    idle = {
        "eps_mode": a.get("eps") == 0,
        "amsgrad_mode": not (a.get("amsgrad") and b.get("amsgrad")),
        "lr_in_momentum": "momentum" in a and not a["momentum"],
        "momentum_decay": a.get("constant_momentum") or b.get("constant_momentum"),
        **{key: not (a.get(key) or b.get(key)) for key in ("l1", "l2")},
        "max_eval": a.get("max_eval") == usual_max_eval(a.get("max_iter", 0)),
        "bare_outputs": wanted.name == "muon" and a.get("adjust_lr") != "original",
    }
    for difference in _fields("", a, b):
        needs_a_schedule = difference.path in ("lr_in_momentum", "weight_lr_power")
        if needs_a_schedule and curves.is_constant(wanted.lr):
            difference = difference._replace(harmless="as long as the rate never changes")
        if difference.path == "ns_coefficients" and isinstance(wanted.rule, Muon):
            difference = difference._replace(wanted=wanted.rule.ns_coefficients)
        if not idle.get(difference.path):
            yield difference


def _shrink(spec: Spec) -> Value:
    assert spec.weight_decay
    value = spec.weight_decay.value
    return curves.times(value, spec.lr) if spec.weight_decay.mode == "decoupled" else value


def _decay(wanted: Spec, got: Spec) -> Iterator[Difference]:
    a, b = (
        s.weight_decay if s.weight_decay and s.weight_decay.value else None for s in (wanted, got)
    )
    if a is None or b is None:
        if a or b:
            yield Difference("weight_decay", a and a.mode, b and b.mode)
        return
    if a.mode == b.mode:
        yield from _fields("weight_decay.", {"value": a.value}, {"value": b.value})
    else:
        convertible = {a.mode, b.mode} == {"decoupled", "unscaled"}
        is_equal = convertible and equal(_shrink(wanted), _shrink(got))
        harmless = "with the converted value, unless the rate is set from outside"
        yield Difference("weight_decay.mode", a.mode, b.mode, harmless if is_equal else "")
    if bool(a.cautious) != bool(b.cautious):
        yield Difference("weight_decay.cautious", bool(a.cautious), b.cautious or None)
    if set(a.exclude) != set(b.exclude):
        yield Difference("weight_decay.exclude", a.exclude, b.exclude or None)
