"""Tensorforce's agent configs, and the optimizers that each agent makes of its arguments."""

from collections.abc import Mapping
from typing import Any

from optiframe.dialects.leftovers import Judge
from optiframe.dialects.libraries.tensorforce import Tensorforce, Tensorforce06, version_of
from optiframe.dialects.libraries.tensorforce_meta import WRAPPER_KEYS
from optiframe.dialects.table import Data
from optiframe.dialects.tree import Place
from optiframe.dialects.vocabulary import is_off

_GENERAL = ("tensorforce", "default")
_WITH_ADAM = (
    *("a2c", "ac", "dpg", "ddpg", "vpg", "reinforce"),
    *("dqn", "ddqn", "double_dqn", "dueling_dqn"),
)
_AGENTS = (*_GENERAL, *_WITH_ADAM, "ppo", "trpo")
_OWN_KEYS = {
    *("reward_estimation", "likelihood_ratio_clipping", "entropy_regularization", "variable_noise"),
    *("subsampling_fraction", "state_preprocessing", "max_episode_timesteps", "start_updating"),
    *("target_sync_frequency", "target_update_weight"),
    *("baseline_optimizer", "parallel_interactions"),
}
_IDLE_AT_1 = ("multi_step", "subsampling_fraction")
_SECOND = ("baseline_optimizer", "critic_optimizer")


def is_agent(config: Mapping[str, Any], is_expected: bool) -> bool:
    """Whether the config is a Tensorforce agent.

    Other libraries have `agent: ppo` too, so the name is enough only if Tensorforce `is_expected`.
    """
    if "agent" not in config:
        return {"update", "objective", "reward_estimation"} <= config.keys()
    is_marked = config["agent"] == "tensorforce" or not _OWN_KEYS.isdisjoint(config)
    is_marked |= {"memory", "batch_size"} <= config.keys() and bool(
        config.keys() & {"network", "update_frequency", "exploration", "discount"}
    )
    return config["agent"] in _AGENTS and (is_marked or is_expected)


def dialect_of(agent: Mapping[str, Any]) -> str:
    is_later = "multi_step" in agent or agent.get("agent") in ("ddqn", "double_dqn", "ddpg")
    part = agent.get("subsampling_fraction")
    is_later |= type(part) is int and part > 1
    is_later |= part is not None and agent.get("agent") == "trpo"
    return version_of(agent) or (Tensorforce06 if is_later else Tensorforce).name


def optimizers(agent: Mapping[str, Any], dialect: str) -> dict[str, Data]:
    """The agent's optimizers by key. A number in place of the second one only weighs its loss."""
    found = {"optimizer": _main(agent, dialect == Tensorforce06.name)}
    found |= {key: agent[key] for key in _SECOND if isinstance(agent.get(key), (str, Mapping))}
    blocks = {
        key: dict(x) if isinstance(x, Mapping) else {"optimizer": x} for key, x in found.items()
    }
    only_copying = [key for key in _SECOND if blocks.get(key, {}).get("type") == "synchronization"]
    return {key: x for key, x in blocks.items() if key not in only_copying}


def used_keys(agent: Mapping[str, Any], dialect: str) -> list[str]:
    """The keys that `optimizers` reads. A target network's copying is no part of an update."""
    if agent.get("agent", "default") in _GENERAL or "optimizer" in agent:
        return ["optimizer", *_SECOND]
    made = _main(agent, dialect == Tensorforce06.name)
    return [*(key for key in made if agent.get(key) == made[key]), *_SECOND]


def judge(home: Place) -> Judge:
    """A judge that counts the wrapper's keys that the agent at `home` has but does not use."""

    def counts(place: Place, value: Any) -> bool | None:
        if place[:-1] == home and place[-1] in WRAPPER_KEYS:
            return not (is_off(value) or (value == 1 and place[-1] in _IDLE_AT_1))
        return None

    return counts


def _main(agent: Mapping[str, Any], is_later: bool) -> Any:
    kind = agent.get("agent", "default")
    if kind in _GENERAL or "optimizer" in agent:
        return agent.get("optimizer", "adam")
    block = {"optimizer": "natural_gradient" if kind == "trpo" else "adam"}
    if "learning_rate" in agent:
        block["learning_rate"] = agent["learning_rate"]
    if kind == "trpo" and is_later:
        defaults = {"learning_rate": 1e-2, "linesearch_iterations": 10, "subsampling_fraction": 1.0}
        return block | {key: agent.get(key, default) for key, default in defaults.items()}
    if kind == "trpo":
        if "subsampling_fraction" in agent:
            block["subsampling_fraction"] = agent["subsampling_fraction"]
        return {"learning_rate": 1e-3, "optimizing_iterations": 10} | block
    if kind != "ppo":
        return block
    repeats = agent.get("multi_step", agent.get("optimization_steps", 10))
    fraction = agent.get("subsampling_fraction", 0.33)
    return block | {"multi_step": repeats, "subsampling_fraction": fraction}
