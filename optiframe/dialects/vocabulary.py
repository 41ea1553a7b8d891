"""The words by which a config's key shows that it changes the updates.

A name is split into words, so `ema` is found in `use_ema` and `EMACallback`, and not in `schema`.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

from optiframe.base.fields import spelt_by
from optiframe.dialects.table import NAME_KEYS, tell
from optiframe.rules import RULES
from optiframe.stages import STAGES


def _any_of(*patterns: str) -> re.Pattern[str]:
    """A pattern that finds any of these patterns as whole words of a name in snake case."""
    return re.compile(rf"(?:^|_)(?:{'|'.join(patterns)})(?=_|\d|$)")


RATES = ("lr", "learning_rate")
_RATE = _any_of("lr[sf]?", "blr", "learning_?rates?")
_CLIPPING = _any_of(
    r"grad\w*clip\w*|clip\w*grad\w*|grad(ient)?s?_?(max_)?norm(alization)?|max_grad(ient)?",
    r"max_norm|(global_)?clip(ping)?_?(by_)?(global_)?(norm|val|value|threshold)|agc",
)
_SCHEDULE = _any_of(
    r"warm_?up\w*|sched(ule[rs]?|ulers|uling)?|lrschedule\w*|one_?cycle|plateau|warm_restarts",
    r"cooldown_(steps|epochs|iters|ratio|frac[a-z]*)",
    r"^(use_)?(cosine|linear|step|poly(nomial)?)_(decay|anneal(ing)?)",
)
_CHOICE_OF_SCHEDULE = re.compile(
    r"((lr|learning_rate)_)?sched(uler?|uling)?(_(type|name))?"
    r"|(anneal|decay)_lr|lr_(anneal(ing)?|decay(_(type|style))?)"
)
_ACCUMULATION = _any_of(
    r"accum\w*|grad(ient)?_acc\w*|acc_(grad|steps|iter)\w*|^(update_freq|iter_size)$"
)
_DECAY = _any_of("w(eight)?_?decay|wd|no_decay|l[12]_(reg[a-z]*|penalty|coef[a-z]*|lambda|decay)")
_OTHERS = _any_of(
    r"layer\w*decay|layer_?wise|llrd|paramwise|param(eter)?_groups?|finetuning$",
    r"ema|swa|(weights?|polyak|model)_averag\w*|(exponential_)?moving_average",
    r"lookahead|^(use_)?a?sam$|sam_rho|stochastic_round(ing)?|trainable_(param|layer|module)\w*",
    r"grad(ient)?_(noise|centrali[sz]ation)|noise_multiplier|(un)?freeze|frozen",
    r"optim|optimi[sz]ers?|adamw?|badam|muon|lion|galore|apollo|adafactor|schedule_?free",
    r"use_(sophia|shampoo|(ada)?lomo|dion|scion|mars|psgd|kfac|grokfast|8bit)|lar[sc]",
)
_BETA = re.compile(r"(adamw?_)?(beta|b)_?[12]")
_NEARBY = re.compile(
    rf"momentum|nesterov|dampening|amsgrad|betas|{_BETA.pattern}|eps|epsilon|opt|opt_\w+|clip|decay"
    r"|clipping|anneal(ing)?|norm_type|l2|milestones"
    r"|decay_(steps?|rate|ratio|epochs?|factor|style|type|milestones)"
)
"""Keys that count only close to the optimizer, since networks, losses and agents have them too."""
_BOOKKEEPING = _any_of(
    r"log|logs|logging|logger|monitor|track|print|plot|report|verbose|save|load|resume|offload",
    r"dir|path|folder|root|checkpoint|ckpt",
    r"in_bwd|in_backward|distributed|overlap|dtype|device|fused|untested",
    r"^(n|num|max|total)_optim[a-z]*_(steps|epochs)$",
)
_OF_OTHER_THINGS = _any_of(
    r"eval|evaluation|test|validation|inference|target|exploration|explore|entropy|ent|kl|loss",
    r"(epsilon|eps|beta|noise|sigma|temp|temperature|dropout|mask|tau)_(sched|warm|decay)\w*",
    r"reward|rewards|obs|action|actions|advantage|vf|range|cliprange|episodes|buffer|replay",
    r"vq|codebook|quantizer|bn|diffusion|sampling|sampler|curriculum|aug|augmentation",
)
_OWN_LOOP = _any_of(
    "train|training|trainer|solver|optimi[sz]ation|h(yper_?)?param(eter)?s",
    "regulari[sz]ation|grad(ient)?s?",
)
_OTHER_SECTIONS = re.compile(
    r"profiler|(\w+_)?loggers?|logging|hydra|wandb|sweep|tokenizer|checkpoint(er|ing)?|compile"
    r"|eval|evaluation|inference|generation|env|environment|exploration|metrics"
    r"|objective|reward_estimation|(\w+_)?preprocessing|replay_buffer|slurm|cluster|launcher|search"
    r"|(\w+_)?(transforms?|augmentations?)|(accelerator|fsdp)_config|zero_optimization"
)
_DATA_OR_LOSS = re.compile(r"(\w+_)?data_?(set|module|loader)?s?|loss|criterion")
_UNMISTAKABLE = _any_of(r"grad\w*clip\w*|clip\w*grad\w*|max_grad_norm|weight_?decay")
_SWITCH_WORDS = ("use", "enable", "enabled", "with", "do", "apply")
_FACTORS = _any_of(r"(lr|rate|decay|wd)_(mult|multiplier|scale|factor)|layer\w*decay|llrd")
_FLOORS = _any_of("min|minimum|end|final|warmup|start|init|initial|decay|steps|epochs|iters")


def words(name: Any) -> str:
    """`name` in snake case, as `EMACallback` is `ema_callback`."""
    name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", str(name))
    return re.sub(r"[-./\s]", "_", name).lower()


def number(value: Any) -> float | None:
    """The number that a value is, or spells: YAML leaves `1e-3` as a string."""
    if isinstance(value, bool) or not isinstance(value, (int, float, str)):
        return None
    try:
        return float(value)
    except ValueError:
        return None


def is_same(first: Any, second: Any) -> bool:
    return bool(first == second) or (number(first) is not None and number(first) == number(second))


def is_off(value: Any) -> bool:
    """Whether the value is empty, zero or false, or is a block that says that it is off."""
    if isinstance(value, Mapping):
        switches = [value[key] for key in ("enabled", "enable", "use") if key in value]
        return not value or any(map(is_off, switches))
    if isinstance(value, str):
        return value.strip().lower() in ("", "none", "null", "false", "no", "off", "0", "0.0")
    return not value


def is_a_setting(name: Any) -> bool:
    """Whether a key, or a class, is named like clipping, a schedule, averaging or their like."""
    name = words(name)
    if _BOOKKEEPING.search(name):
        return False
    if _switches_a_rule_or_stage(name):
        return True
    if _RATE.search(name):
        return not name.endswith("lr_size")  # In `lr_size`, lr means low resolution.
    if _DECAY.search(name) or "grad_norm" in name or "grad_clip" in name:
        return not name.startswith("eval")
    kinds = (_CLIPPING, _SCHEDULE, _ACCUMULATION, _OTHERS)
    return any(kind.search(name) for kind in kinds) and not _OF_OTHER_THINGS.search(name)


def _switches_a_rule_or_stage(name: str) -> bool:
    own = [*RULES, *STAGES]
    return switched(name) != name and spelt_by(switched(name), own) is not None


def is_a_setting_anywhere(name: Any) -> bool:
    """Whether a key is about the updates even among the settings of the data or the loss."""
    name = words(name)
    return bool(_UNMISTAKABLE.search(name) or _ACCUMULATION.search(name))


def is_a_setting_nearby(name: Any, value: Any) -> bool:
    """Whether a key with a common name is the optimizer's, given that it stands close to it."""
    name, amount = words(name), number(value)
    if name in ("eps", "epsilon"):  # An agent's exploration and PPO's range are far larger.
        return amount is not None and amount < 0.01
    if name == "norm_type":
        return amount not in (None, 2)
    if name == "clip":  # CLIP is also the name of a network.
        return amount is not None or value is True
    return bool(_NEARBY.fullmatch(name)) and name != "opt_level"


def is_idle(name: Any, value: Any) -> bool:
    """Whether a setting has the value at which it does nothing."""
    name, amount = words(name), number(value)
    if isinstance(value, Mapping):
        kinds = [value[key] for key in NAME_KEYS if key in value]
        if len(value) == len(kinds) == 1 or (kinds and all(map(is_off, kinds))):
            return is_idle(name, kinds[0])
        return is_off(value) or all(x is None or x is False for x in value.values())
    if _BETA.fullmatch(name):
        return value is None
    if amount == 0:  # A rate of 0 is not idle: it freezes its parameters.
        return not _RATE.search(name) or bool(_FLOORS.search(name) or _SCHEDULE.search(name))
    if amount == 1:
        is_period = _ACCUMULATION.search(name) or name.endswith("frequency")
        return bool(is_period or _FACTORS.search(name))
    if amount is not None:
        return amount < 0 or math.isinf(amount) if name != "norm_type" else False
    return is_off(value) or value in ("constant", "fixed")


def is_a_decay(name: Any) -> bool:
    return bool(_DECAY.search(words(name)))


def is_a_clip(name: Any) -> bool:
    return is_a_setting(name) and bool(_CLIPPING.search(words(name)))


def is_a_choice_of_schedule(name: Any) -> bool:
    """Whether the key says which schedule there is, or whether there is one."""
    return bool(_CHOICE_OF_SCHEDULE.fullmatch(switched(name)))


def is_about_other_things(section: Any) -> bool:
    """Whether a section's name shows that nothing in it is about the updates."""
    return bool(_OTHER_SECTIONS.fullmatch(words(section)))


def is_about_data_or_loss(section: Any) -> bool:
    return bool(_DATA_OR_LOSS.fullmatch(words(section)))


def is_about_callbacks(section: Any) -> bool:
    return words(section).endswith(("callbacks", "hooks"))


def is_about_training(section: Any) -> bool:
    return bool(_OWN_LOOP.search(words(section)))


def switched(name: Any) -> str:
    """What a switch turns on and off, as `ema` for `use_ema`."""
    return "_".join(word for word in words(name).split("_") if word not in _SWITCH_WORDS)


def tell_of_accumulation(key: str, calls: int) -> None:
    if calls > 1:
        tell(
            f"{key} has become accumulate: {calls}, so step on every batch. Under a trainer that "
            'accumulates by itself, use its adapter, or Spec(spec.to_dict() | {"accumulate": 1}).'
        )
