"""How a person gets a setting in a library where no keyword of the optimizer gives it."""

from optiframe.schedules import nominal
from optiframe.spec import Spec

_RECIPES = {
    "torch": {
        "clip_norm": "call clip_grad_norm_(params, {}) before each step",
        "per_tensor": "call clip_grad_norm_(param, {}) on each parameter before each step",
        "clip_value": "call clip_grad_value_(params, {}) before each step",
        "exclude": "give a param group with weight_decay=0 to just these: {}",
        "groups": "make a param group for each of the other side's groups, and no others",
        "accumulate": "step once in {} backward passes, on their mean",
    },
    "optax": {
        "clip_norm": "start the chain with optax.clip_by_global_norm({}) as its only norm clip",
        "clip_value": "put optax.clip({}) before the optimizer in the chain",
        "exclude": "pass a mask that is False for just these: {}",
        "l2": "put optax.add_decayed_weights({}) before the optimizer, as the only decay",
        "groups": "use optax.partition, with a label for each of the other side's groups",
        "maximize": "flip the sign of the updates: optax.scale(-rate) descends",
        "accumulate": "wrap it in optax.MultiSteps(tx, {})",
        "lookahead": "wrap it in optax.lookahead(tx, {})",
    },
    "keras": {"exclude": "call exclude_from_weight_decay for just these: {}"},
}
_STAGES = {
    "clip_norm": "clipping by norm",
    "clip_value": "clipping by value",
    "lookahead": "lookahead",
}


def of(library: str, key: str, wanted: Spec) -> str | None:
    """What gives the library's optimizer the setting `key` of `wanted`."""
    recipes, stage = _RECIPES.get(library, {}), key.partition(".")[0]
    if stage in _STAGES and getattr(wanted, stage) is None:
        return f"take out the {_STAGES[stage]}" if stage in recipes else None
    name, value = _wish(key, wanted)
    if name == "exclude" and not value:
        return "decay every parameter" if name in recipes else None
    if name == "accumulate" and value == 1:
        return "update in every step" if name in recipes else None
    return recipes[name].format(value) if name in recipes else None


def _wish(key: str, wanted: Spec) -> tuple[str, object]:
    clip, decay, ahead = wanted.clip_norm, wanted.weight_decay, wanted.lookahead
    if key in ("clip_norm", "clip_norm.per_tensor") and clip:
        return "per_tensor" if clip.per_tensor else "clip_norm", nominal(clip.value)
    if key == "weight_decay.exclude" and decay:
        return "exclude", ", ".join(decay.exclude)
    if key.startswith("weight_decay") and decay and decay.mode == "l2":
        return "l2", nominal(decay.value)
    if key.startswith("lookahead") and ahead:
        reset = ", reset_state=True" * ahead.reset_state
        return "lookahead", f"{ahead.period}, {ahead.step_size}{reset}"
    return key, getattr(wanted, key, None)
