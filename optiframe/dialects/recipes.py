"""How a person gets a setting in a library where no keyword of the optimizer gives it."""

from typing import NamedTuple

from optiframe.schedules import nominal
from optiframe.spec import Spec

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
SPARING_VECTORS = {
    "torch": '[{"params": [p for p in params if p.ndim > 1]}, '
    '{"params": [p for p in params if p.ndim <= 1], "weight_decay": 0}]',
    "optax": "mask=lambda params: jax.tree.map(lambda x: x.ndim > 1, params)",
    "keras": "optimizer.exclude_from_weight_decay("
    "[x for x in model.trainable_variables if len(x.shape) <= 1])",
}
"""The code of the usual `exclude`, which spares each parameter that has at most one axis."""
_IN_WORDS = {("torch", "accumulate"), *((x, y) for x in _RECIPES for y in ("exclude", "groups"))}
_STAGES = {
    "clip_norm": "clipping by norm",
    "clip_value": "clipping by value",
    "lookahead": "lookahead",
}


class Recipe(NamedTuple):
    text: str
    is_pasteable: bool = True
    """The text has all the code that it needs."""


def of(library: str, key: str, wanted: Spec) -> Recipe | None:
    """What gives the library's optimizer the setting `key` of `wanted`."""
    recipes, stage = _RECIPES.get(library, {}), key.partition(".")[0]
    if stage in _STAGES and getattr(wanted, stage) is None:
        return Recipe(f"take out the {_STAGES[stage]}") if stage in recipes else None
    name, value = _wish(key, wanted)
    if name not in recipes:
        return None
    if name == "exclude" and not value:
        return Recipe("decay every parameter")
    if name == "accumulate" and value == 1:
        return Recipe("update in every step")
    return Recipe(recipes[name].format(value), (library, name) not in _IN_WORDS)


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
