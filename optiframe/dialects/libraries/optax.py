"""optax. Its transformations are closures, so a config names the function that makes one."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from optiframe.base.fields import invalid, rename
from optiframe.dialects import curves
from optiframe.dialects.libraries import optax_schedules
from optiframe.dialects.libraries.optax_entries import ENTRIES
from optiframe.dialects.table import Data, Dialect, compacted, tell
from optiframe.errors import SpecError
from optiframe.schedules import Schedule, nominal
from optiframe.spec import Spec

_MOMENT_DTYPES = ("mu_dtype", "accumulator_dtype")
MASK_KEYS = ("mask", "weight_decay_mask")
_OWN_DECAY = (
    *("lamb", "adafactor", "muon", "schedule_free_adamw", "schedule_free_sgd", "novograd"),
    *("lars", "fromage", "prodigy"),
)
_NO_RULE = "there is no such rule yet; register_rule adds one"
_REFUSED = {
    "lbfgs": "its first step and its line search are not torch's, which a spec's lbfgs follows",
    "sam": "write the optimizer inside it, with sam: {rho: ...} beside its keywords",
    "schedule_free": "write schedule_free_adamw or schedule_free_sgd",
    "cocob": "it scales the gradients by the rate, where a spec's cocob follows Addons",
    "dpsgd": "it needs each example's gradient",
    "sophia": "it needs the Hessian's diagonal",
    **dict.fromkeys(("acprop", "dadapt_adamw", "dog", "dowg", "galore", "madgrad"), _NO_RULE),
    **dict.fromkeys(("mechanize", "momo", "momo_adam", "simplified_ademamix"), _NO_RULE),
}


def _is_bfloat16(data: Data, key: str) -> bool:
    """Whether the keyword asks for bfloat16. Raises if a spec cannot keep its state that way."""
    dtype = data.get(key)
    name = str(getattr(dtype, "__name__", dtype)).rpartition(".")[2]
    if dtype is None or name == "float32":
        return False
    if key not in _MOMENT_DTYPES:
        hint = " It is the dtype of z, a copy of the weights, which a spec never makes compact."
        raise invalid(key, name, "float32 or null", hint)
    if name != "bfloat16":
        raise invalid(key, name, "bfloat16, float32 or null", " A spec's state has no such dtype.")
    return True


class Optax(Dialect):
    name = "optax"
    title = "optax"
    absent_gradients = False
    entries = ENTRIES
    refused = _REFUSED
    schedules: ClassVar = optax_schedules.SCHEDULES

    def read(self, config: Mapping[str, Any]) -> Data:
        data = dict(config)
        narrow = [key for key in (*_MOMENT_DTYPES, "state_dtype") if _is_bfloat16(data, key)]
        for key in MASK_KEYS:
            if data.get(key) is not None and data.get("decoupled_weight_decay"):
                raise SpecError(f"{key}: it masks weight_decay, and not decoupled_weight_decay.")
        for key in ("b3", "alpha", "scaling"):  # These take optax's schedules too.
            if isinstance(value := data.get(key), Mapping):
                data[key] = self.read_value(value, key)
            elif callable(value):
                data[key] = curves.curve("product", of=[self.read_value(value, key)])
        if (rate := data.get("adam_learning_rate")) is not None:
            data["adam_learning_rate"] = self.read_value(rate, "adam_learning_rate")
        native = super().read(data)
        if narrow and (native["name"] != "sgd" or native.get("momentum")):  # Else it has no state.
            native["precision"] = compacted(native["precision"], narrow[0], state="bfloat16")
            tell(
                f"{narrow[0]}: read as precision.state: bfloat16. optax rounds only the momentum, "
                "to nearest, while a spec rounds every moment, with a dither. So the updates are "
                "close, but not equal."
            )
        return native

    def flatten(self, config: Data) -> Data:
        if isinstance(config.get("name"), str):
            config["name"] = config["name"].removeprefix("optax.").removeprefix("contrib.")
        return config

    def read_chain(self, chain: Data) -> Data:
        if isinstance(block := chain.get("lookahead"), Mapping):
            aliases = {"sync_period": "period", "slow_step_size": "step_size"}
            chain["lookahead"] = rename(block, aliases, "lookahead")
        if isinstance(block := chain.get("moving_average"), Mapping) and "debias" in block:
            chain["moving_average"] = {"init": "zero", **block}  # The keyword of `optax.ema`.
        if isinstance(block := chain.get("weight_decay"), Mapping) and "mode" in block:
            chain["weight_decay"] = self.read_decay(block, None, "weight_decay")
        return chain

    def spell(self, schedule: Schedule) -> Iterator[Data]:
        return optax_schedules.spell(schedule)

    def assemble(self, spec: Spec, name: str, keywords: Data) -> Data:
        entry, decay, ahead = self.entries[name], spec.weight_decay, spec.lookahead
        # A decay that is written as a block stands for `add_decayed_weights`. If the rule has the
        # decay built in, that transformation can only go before the rule, as an L2 term.
        separable = decay and decay.value and (decay.mode == "l2" or entry.rule not in _OWN_DECAY)
        if (
            decay
            and separable
            and (decay.mode != entry.decay or not isinstance(decay.value, float))
        ):
            restarts = ahead and ahead.reset_state  # A reset restarts the decay's schedule too.
            value = nominal(decay.value) if restarts else self.write_value(decay.value)
            keywords.pop("weight_decay_rate", None)
            keywords["weight_decay"] = {"value": value, "mode": decay.mode}
        if name == "sm3":  # sm3 takes no schedule.
            keywords["learning_rate"] = nominal(spec.lr)
        if spec.precision.state != "float32":
            keywords |= {key: "bfloat16" for key in _MOMENT_DTYPES if key in entry.keys}
        if spec.maximize:
            keywords["maximize"] = True
        if spec.clip_norm:
            keywords["clip_norm"] = nominal(spec.clip_norm.value)
        if spec.clip_value:
            keywords["clip_value"] = nominal(spec.clip_value)
        if ahead:
            keywords["lookahead"] = {"sync_period": ahead.period, "slow_step_size": ahead.step_size}
            keywords["lookahead"]["reset_state"] = ahead.reset_state
        elif spec.accumulate > 1:  # MultiSteps cannot carry lookahead's pair of parameters.
            keywords["accumulate"] = spec.accumulate
        return {"name": name, **keywords}
