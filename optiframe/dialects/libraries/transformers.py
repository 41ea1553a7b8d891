"""transformers: the Trainer's arguments, and AdamWeightDecay of its TensorFlow models.

TrainingArguments are read as the torch optimizer and scheduler that the Trainer builds.
"""

import difflib
import json
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from optiframe.base.fields import Beta, Fraction, NonNegative, Period, choose, invalid, read
from optiframe.dialects import vocabulary
from optiframe.dialects.leftovers import Judge, Leftovers
from optiframe.dialects.libraries import keras2
from optiframe.dialects.libraries.keras_configs import KerasFamily, is_serialized
from optiframe.dialects.questions import needs_length, needs_partial
from optiframe.dialects.table import Data, Key, compacted, name_in, sparing, tell
from optiframe.dialects.tree import Place, References, sections, shown
from optiframe.dialects.vocabulary import is_idle, is_off, is_same, tell_of_accumulation
from optiframe.errors import SpecError
from optiframe.spec import Spec, chain_keys

DEFAULTS: Data = {
    "optim": "adamw_torch",
    "optim_args": None,
    "adafactor": False,
    "learning_rate": 5e-5,
    "weight_decay": 0.0,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_epsilon": 1e-8,
    "max_grad_norm": 1.0,
    "gradient_accumulation_steps": 1,
    "lr_scheduler_type": "linear",
    "lr_scheduler_kwargs": None,
    "warmup_steps": 0,
    "warmup_ratio": None,
    "max_steps": -1,
}
UNDECAYED_NAMES = r"(?i)bias|layernorm|rmsnorm|(^|[._/])norm($|[./])"
"""The Trainer does not decay parameters with these names, nor any of an `nn.LayerNorm`."""
UNDECAYED = ("norm", f"re:{UNDECAYED_NAMES}")
_TORCHAO = "adamw_torch_8bit"
EIGHT_BITS = ("adamw_bnb_8bit", "adamw_8bit", "paged_adamw_8bit", _TORCHAO)
_ADAMW = (
    *("adamw_torch", "adamw_torch_fused", "adamw_torch_xla", "adamw_torch_npu_fused"),
    *EIGHT_BITS,
)
_WITH_ARGS = {
    "sgd": ("SGD", ("momentum", "dampening", "nesterov")),
    "adagrad": ("Adagrad", ("lr_decay", "eps")),
    "rmsprop": ("RMSprop", ("momentum", "alpha", "eps", "centered")),
}
"""Each torch class, with the `optim_args` that reach it."""
_SCHEDULERS = {
    "linear": "get_linear_schedule_with_warmup",
    "cosine": "get_cosine_schedule_with_warmup",
    "cosine_with_restarts": "get_cosine_with_hard_restarts_schedule_with_warmup",
    "polynomial": "get_polynomial_decay_schedule_with_warmup",
    "constant": "get_constant_schedule",
    "constant_with_warmup": "get_constant_schedule_with_warmup",
    "inverse_sqrt": "get_inverse_sqrt_schedule",
    "cosine_with_min_lr": "get_cosine_with_min_lr_schedule_with_warmup",
    "cosine_warmup_with_min_lr": "get_cosine_with_min_lr_schedule_with_warmup_lr_rate",
    "warmup_stable_decay": "get_wsd_schedule",
}
BY_A_METRIC = ("reduce_lr_on_plateau", "greedy")
_FOREIGN = {"optimizer": "optim"} | dict.fromkeys(
    ("lr_scheduler", "scheduler"), "lr_scheduler_type"
)
"""Keys of other programs, each with the Trainer's key for the same thing."""
_MARKS = ("lr_scheduler_type", "per_device_train_batch_size", "optim_args")
_BEFORE_5_3 = (
    *("_n_gpu", "adafactor", "dispatch_batches", "evaluation_strategy", "fp16_backend"),
    *("fp16_opt_level", "fsdp_min_num_params", "fsdp_transformer_layer_cls_to_wrap"),
    *("group_by_length", "half_precision_backend", "include_inputs_for_metrics"),
    *("include_tokens_per_second", "jit_mode_eval", "mp_parameters", "no_cuda"),
    *("overwrite_output_dir", "past_index", "per_gpu_eval_batch_size", "per_gpu_train_batch_size"),
    *("push_to_hub_model_id", "push_to_hub_organization", "push_to_hub_token", "ray_scope"),
    *("save_safetensors", "sharded_ddp", "split_batches", "torchdynamo", "tpu_metrics_debug"),
    *("tpu_num_cores", "use_ipex", "use_legacy_prediction_loop", "use_mps_device", "xpu_backend"),
    "tp_size",
)
"""Keys that were gone by 5.3, the first version to pass `optim_args` to torch's classes."""
_SINCE_5 = ("enable_jit_checkpoint", "train_sampling_strategy")
"""Keys that came with version 5, where `warmup_ratio` wins over `warmup_steps`. Before, it lost."""


def is_marked(config: Mapping[str, Any]) -> bool:
    """Whether the config has the Trainer's own keys, and names its optimizer in no other way."""
    marks = sum(key in config for key in _MARKS)
    has_common_key = any(key in config for key in ("learning_rate", "warmup_ratio", "max_steps"))
    is_sure = config.get("optim") in _ADAMW or marks > 1 or (marks == 1 and has_common_key)
    return is_sure and all(config.get(key) is None for key in (*_FOREIGN, "lr"))


def count_keys(config: Mapping[str, Any]) -> int:
    """How many of the Trainer's keys the block has."""
    sections = [key for key in ("optim", "weight_decay") if isinstance(config.get(key), Mapping)]
    return len((config.keys() & {*DEFAULTS, *_MARKS, "num_train_epochs"}) - {*sections})


def own_keys(config: Mapping[str, Any]) -> Data:
    """The keys that are read: the Trainer's, those that tell its version, and a spec's own."""
    own = {*DEFAULTS, *_BEFORE_5_3, *_SINCE_5, *chain_keys()}
    if not isinstance(config.get("precision"), Mapping):  # Scripts use this key for a dtype.
        own.remove("precision")
    # `to_sanitized_dict`, which loggers save, writes None as text.
    return {key: None if x == "None" else x for key, x in config.items() if key in own}


def with_version(config: Data, root: Data) -> Data:
    """The arguments with the keys that tell their version, from any section of their file."""
    marks = {*_BEFORE_5_3, *_SINCE_5} - {*DEFAULTS}
    return {key: None for _, block in sections(root) for key in block if key in marks} | config


def without_metric(config: Data, place: Place) -> tuple[Data, list[str]]:
    """The arguments without a scheduler that follows a metric, and its path if there is one."""
    if (kind := config.get("lr_scheduler_type")) not in BY_A_METRIC:
        return config, []
    idle = {"lr_scheduler_kwargs": None, "warmup_steps": 0, "warmup_ratio": None}
    path = f"{shown((*place, 'lr_scheduler_type'))} ({kind} follows a metric)"
    return config | idle | {"lr_scheduler_type": "constant"}, [path]


def judge(config: Mapping[str, Any], home: Place) -> Judge:
    """A judge of a file's other keys. `config` holds its arguments, which stand at `home`."""

    def counts(place: Place, value: Any) -> bool | None:
        key = place[-1]
        if "deepspeed" in place and value == "auto":  # The Trainer fills in its own value.
            return False
        if key == "deepspeed":  # Its file may replace the optimizer and the scheduler.
            return None if isinstance(value, Mapping) else not is_off(value)
        if _undoes_a_default(key, value, config):
            return True
        if place[:-1] == home:
            return not is_idle(key, value) if meant_by(key) else None
        if key in DEFAULTS and not isinstance(value, Mapping):
            return not (value is None or is_same(value, config.get(key, DEFAULTS[key])))
        return None

    return counts


def _undoes_a_default(key: Any, value: Any, config: Mapping[str, Any]) -> bool:
    """Whether the key turns off clipping or the schedule, which the Trainer has by default."""
    if value is None or not is_idle(key, value):
        return False
    if vocabulary.is_a_clip(key):
        return config.keys().isdisjoint(("max_grad_norm", "clip_norm"))
    kind = str(config.get("lr_scheduler_type"))
    return vocabulary.is_a_choice_of_schedule(key) and not kind.startswith("constant")


def meant_by(key: Any) -> str | None:
    """The Trainer's key that this key may be a mistake for."""
    near = difflib.get_close_matches(str(key), DEFAULTS, n=1, cutoff=0.86)
    slips = (x for x in near if not str(key).endswith(f"_{x}"))  # `kl_warmup_steps` is no typo.
    return _FOREIGN.get(key) or next(slips, None)


def with_suggestion(name: str, key: Any) -> str:
    return f"{name} (the Trainer's key is {meant!r})" if (meant := meant_by(key)) else name


def as_torch(config: Mapping[str, Any]) -> Data:
    """The config, in the dialect `torch`, of the optimizer that the Trainer builds."""
    own = own_keys(config)
    others = Leftovers(References(config), (), [(key,) for key in own], judge(own, ()))
    left_out = [with_suggestion(str(item), item.place[0]) for item in others]
    if left_out := left_out + without_metric(own, ())[1]:
        raise needs_partial(left_out)
    given = DEFAULTS | {key: x for key, x in own.items() if key in DEFAULTS}
    chain = {key: x for key, x in own.items() if key in chain_keys() and key not in DEFAULTS}
    if given["warmup_ratio"] is not None and not own.keys().isdisjoint(_SINCE_5):
        given["warmup_steps"] = 0
    data = _optimizer(given, next((key for key in _BEFORE_5_3 if key in own), None))
    if "precision" in data:
        chain["precision"] = compacted(chain.get("precision"), "optim", **data["precision"])
    data |= {"lr": read(given["learning_rate"], NonNegative, "learning_rate")}
    data["weight_decay"] = decay = given["weight_decay"]
    if not isinstance(decay, Mapping) and read(decay, NonNegative, "weight_decay"):
        data["weight_decay"] = {"value": decay, "exclude": UNDECAYED, "optional": True}
    limit = read(given["max_grad_norm"], float | None, "max_grad_norm") or 0.0
    data["clip_norm"] = limit if limit > 0 else None
    calls = "gradient_accumulation_steps"
    data["accumulate"] = read(given[calls], Period, calls)
    tell_of_accumulation(calls, data["accumulate"])
    twins = {"lr": "learning_rate", "clip_norm": "max_grad_norm", "accumulate": calls}
    for ours, theirs in twins.items():
        if ours in chain and theirs in config:
            raise SpecError(f"{ours}: given twice, also as {theirs}.")
    return data | {"lr_scheduler": _scheduler(given)} | chain


def _optimizer(given: Data, old_key: str | None) -> Data:
    """The torch class and its keywords. `old_key`, if any, shows a version before 5.3."""
    name = "adafactor" if given["adafactor"] else getattr(given["optim"], "value", given["optim"])
    hint = " The others have arithmetic that a spec lacks."
    if name not in (known := (*_ADAMW, *_WITH_ARGS)):
        raise invalid("optim", name, f"one of {', '.join(known)}", hint)
    text = read(given["optim_args"] or "", str, "optim_args").replace(" ", "")
    pairs = dict(item.partition("=")[::2] for item in text.split(",") if item)
    compact = {"precision": _eight_bits(name, pairs)} if name in EIGHT_BITS else {}
    cls, passed = _WITH_ARGS.get(name, ("AdamW", ()))
    trainer = "the Trainer"
    if passed and old_key:
        passed, trainer = (), f"the Trainer of a version that has {old_key}"
    if ignored := [key for key in pairs if key not in passed]:
        tell(f"optim_args: for {name} {trainer} ignores {', '.join(ignored)}, as does the spec.")
    data: Data = {"name": cls} | {key: x for key, x in pairs.items() if key in passed}
    for flag in data.keys() & {"nesterov", "centered"}:
        data[flag] = data[flag].lower() in ("true", "1", "yes")
    if cls == "AdamW":
        data["betas"] = [read(given[key], Beta, key) for key in ("adam_beta1", "adam_beta2")]
        data["eps"] = read(given["adam_epsilon"], NonNegative, "adam_epsilon")
    return data | compact


def _eight_bits(name: str, pairs: dict[str, str]) -> Data:
    """The `precision` for an 8-bit AdamW. The `optim_args` that reach it leave `pairs`."""
    precision, notes = {"state": "8bit"}, []
    if name != _TORCHAO:
        notes.append(
            "The Trainer keeps the state of embeddings in 32 bits; for that, add "
            "groups: [{match: embedding, precision: {state: float32}}]."
        )
    else:
        if pairs.pop("block_size", None):
            notes.append("A spec chooses its own block_size.")
        if pairs.pop("bf16_stochastic_round", "").lower() in ("y", "yes", "t", "true", "on", "1"):
            precision["weights"] = "compensated"
            notes.append("In place of bf16_stochastic_round, the spec keeps what rounding drops.")
    if name.startswith("paged"):
        notes.append("A spec does not page its state out of the GPU.")
    library = "torchao" if name == _TORCHAO else "bitsandbytes"
    reading = (
        f"optim: {name} is read as adamw with precision.state: 8bit. That has another code than "
        f"{library} and rounds with a dither, so the updates are close, but not equal."
    )
    tell(" ".join([reading, *notes]))
    return precision


def _scheduler(given: Data) -> Data | None:
    kind = choose(given["lr_scheduler_type"], _SCHEDULERS, "lr_scheduler_type")
    keywords = _keywords(given["lr_scheduler_kwargs"])
    warmup = read(given["warmup_steps"] or 0, NonNegative, "warmup_steps")
    ratio = read(given["warmup_ratio"] or 0, Fraction, "warmup_ratio")
    if kind.startswith("constant") and (keywords or (kind == "constant" and (warmup or ratio))):
        ignored = "lr_scheduler_kwargs" if keywords else "the warm-up"
        tell(f"lr_scheduler_type: under {kind} the Trainer ignores {ignored}, as does the spec.")
        keywords = {}
    if kind == "constant":
        return None

    def length() -> int:
        if (steps := read(given["max_steps"] or -1, int, "max_steps")) <= 0:
            raise needs_length("max_steps")
        return int(steps)

    share = warmup or ratio
    warmup = int(warmup) if warmup >= 1 else share and math.ceil(length() * share)
    if kind not in ("constant_with_warmup", "inverse_sqrt") and "num_stable_steps" not in keywords:
        if warmup >= length() and kind in ("linear", "cosine", "polynomial"):
            kind, keywords = "constant_with_warmup", {}  # The run ends inside its warm-up.
        else:
            keywords["num_training_steps"] = length()
    return {"name": _SCHEDULERS[kind], "num_warmup_steps": warmup, **keywords}


def _keywords(value: Any) -> Data:
    try:
        keywords = json.loads(value) if isinstance(value, str) else value or {}
    except json.JSONDecodeError:
        keywords = None
    if not isinstance(keywords, Mapping):
        raise invalid("lr_scheduler_kwargs", value, "a dict, or one in JSON")
    return dict(keywords)


def undecayed(model: Any) -> list[Any]:
    """The parameters of a torch model that the Trainer spares."""
    return [
        parameter
        for name, parameter in model.named_parameters()
        if re.search(UNDECAYED_NAMES, name)
        or any(
            (cls.__module__, cls.__name__) == ("torch.nn.modules.normalization", "LayerNorm")
            for cls in type(model.get_submodule(name.rpartition(".")[0])).__mro__
        )
    ]


_EXCLUDE, _INCLUDE = "exclude_from_weight_decay", "include_in_weight_decay"
_UNSAID: Any = object()
_USUAL = ("LayerNorm", "layer_norm", "bias")
"""The names that `create_optimizer` excludes. Its optimizers always have a schedule."""


def _exclude(given: Data, native: Data) -> None:
    if not native["weight_decay"] or "exclude" in native["weight_decay"]:
        return
    patterns = given[_EXCLUDE]
    if patterns is _UNSAID:
        patterns = _USUAL if isinstance(native["lr"], Mapping) else ()
        spared = f"{', '.join(_USUAL)}, as create_optimizer does" if patterns else "nothing"
        tell(
            f"{_EXCLUDE}: AdamWeightDecay does not save it. The spec spares {spared}. To say "
            "otherwise, add that key."
        )
    if excluded := "|".join(read(patterns or [], tuple[str, ...], _EXCLUDE)):
        included = "|".join(read(given[_INCLUDE] or [], tuple[str, ...], _INCLUDE))
        pattern = f"^(?!.*({included})).*({excluded})" if included else excluded
        native["weight_decay"] |= sparing([f"re:{pattern}"])


_KEYS = {"weight_decay_rate": Key(0.0, "weight_decay"), _EXCLUDE: Key(_UNSAID), _INCLUDE: Key(None)}
_ADAM = replace(keras2.ENTRIES["Adam"].plus(_KEYS, _exclude), rule="adamw", decay="decoupled")


class Transformers(KerasFamily):
    name = "transformers"
    title = "transformers"
    has_name_key = False
    entries: ClassVar = {"AdamWeightDecay": _ADAM}

    def owns(self, config: Mapping[str, Any]) -> bool:
        is_named = name_in(config) in self.entries and self.fits(config)
        return is_named or super().owns(config) or is_marked(config)

    def lend(self, config: Data) -> tuple[str, Data] | None:
        is_keras = "name" in config and not is_marked(config)
        if is_keras or is_serialized(config):
            return None
        return "torch", as_torch(config)

    def propose(self, spec: Spec, name: str) -> Data:
        raise SpecError("this dialect is only read. Give the Trainer the result of to_torch")
