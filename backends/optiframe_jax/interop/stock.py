"""Builds a spec from optax's own transformations."""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import optax

from optiframe.dialects import outgoing
from optiframe.dialects.libraries.optax import MASK_KEYS
from optiframe.dialects.libraries.optax_entries import ENTRIES, OTHER_NOISE
from optiframe.errors import OptiframeWarning
from optiframe.spec import Spec
from optiframe_jax.describe import describe
from optiframe_jax.step import masks

_STAGES = ("name", "maximize", "clip_norm", "clip_value", "lookahead", "accumulate")


def build(spec: Spec, params: Any) -> Any:
    spec = spec if params is None else masks.resolved(spec, params)
    dtypes = [getattr(leaf, "dtype", None) for leaf in jax.tree.leaves(params)]
    outgoing.check_precision(spec, "optax", dtypes)
    outgoing.check_tensors(spec, "optax", describe(params))
    chain = []
    if (spec.groups or spec.layer_decay) and params is not None:
        parts = outgoing.split(spec, describe(params))
        configs = [outgoing.exact(part, "optax") for part, _ in parts]
        structure = jax.tree.structure(params)
        owners = {i: str(number) for number, (_, indices) in enumerate(parts) for i in indices}
        labels = structure.unflatten([owners.get(i, "frozen") for i in range(structure.num_leaves)])
        if len(owners) < structure.num_leaves:  # First, so that they do not count in the norm.
            chain.append(optax.masked(optax.set_to_zero(), jax.tree.map("frozen".__eq__, labels)))
        rules = {str(number): _rule(config, None) for number, config in enumerate(configs)}
        rule = optax.multi_transform(rules | {"frozen": optax.set_to_zero()}, labels)
        config = configs[0] if configs else {}
    else:
        config = outgoing.exact(outgoing.excluding(spec), "optax")
        selective = spec.weight_decay and spec.weight_decay.value and spec.weight_decay.exclude
        mask = (lambda tree: _decayed(spec, tree)) if selective else None
        rule = _rule(config, mask(params) if mask and params is not None else mask)

    if spec.needs_loss and spec.maximize:
        raise outgoing.lacking("optax", ["maximize: it would not negate the loss"])
    if config.get("maximize"):
        chain.append(optax.scale(-1.0))
    if "clip_norm" in config:
        chain.append(optax.clip_by_global_norm(config["clip_norm"]))
    if "clip_value" in config:
        chain.append(optax.clip(config["clip_value"]))
    whole = optax.chain(*chain, rule) if chain else rule
    if "lookahead" in config:
        return optax.lookahead(whole, **config["lookahead"])
    if "accumulate" in config:
        return optax.MultiSteps(whole, config["accumulate"]).gradient_transformation()
    return whole


def _decayed(spec: Spec, tree: Any) -> Any:
    exempt = set(outgoing.undecayed(masks.resolved(spec, tree), describe(tree)))
    structure = jax.tree.structure(tree)
    return structure.unflatten([i not in exempt for i in range(structure.num_leaves)])


def _value(config: Any) -> Any:
    """A number, or the schedule that a config names."""
    if not isinstance(config, Mapping):
        return config
    keywords = {key: value for key, value in config.items() if key != "name"}
    if "schedules" in keywords:
        keywords["schedules"] = [_value(part) for part in keywords["schedules"]]
    return getattr(optax.schedules, config["name"])(**keywords)


def _made(name: str, **keywords: Any) -> Any:
    """Calls optax's function `name`. A keyword that an older optax lacks must have its default."""
    make = getattr(optax, name, None) or getattr(optax.contrib, name)
    for key in keywords.keys() - inspect.signature(make).parameters.keys():
        if keywords.pop(key) != getattr(ENTRIES[name].keys[key], "default", None):
            raise outgoing.lacking("optax", [f"{key}: not in {name} of {optax.__version__}"])
    return make(**keywords)


def _rule(config: Mapping[str, Any], mask: Any) -> Any:
    """The optimizer with its weight decay."""
    name, rule_keys = config["name"], ENTRIES[config["name"]].keys
    keywords = {key: value for key, value in config.items() if key not in _STAGES}
    if "learning_rate" in keywords:
        keywords["learning_rate"] = _value(keywords["learning_rate"])
    rate = keywords.get("learning_rate")
    if name == "noisy_sgd":
        warnings.warn(f"{OTHER_NOISE}.", OptiframeWarning, stacklevel=2)
    if not isinstance(keywords.get("weight_decay"), Mapping):
        masks = {key: mask for key in rule_keys if key in MASK_KEYS and mask is not None}
        if mask is not None and (not masks or name == "muon"):
            reason = f"weight_decay.exclude: optax's {name} has no mask for all of its decay"
            raise outgoing.lacking("optax", [reason])
        return _made(name, **keywords, **masks)
    block = keywords.pop("weight_decay")
    rule = _made(name, **keywords, **({"weight_decay": 0.0} if "weight_decay" in rule_keys else {}))
    decay = _value(block["value"])
    if block["mode"] == "l2":
        return optax.chain(optax.add_decayed_weights(decay, mask), rule)
    factor = rate if block["mode"] == "decoupled" else 1.0

    def shrink(count: Any) -> Any:
        return -(decay(count) if callable(decay) else decay) * (
            factor(count) if callable(factor) else factor
        )

    scheduled = callable(decay) or callable(factor)
    return optax.chain(rule, optax.add_decayed_weights(shrink if scheduled else shrink(0), mask))
