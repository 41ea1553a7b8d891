"""The network with its scalers as one function, in a file that needs only the framework."""

import os
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from optiframe.base.ops import Array
from optiframe.errors import OptiframeWarning
from optiframe.transformer.batch import Batch, joined, parts_of
from optiframe.transformer.trainer import Built

_NOTICEABLE = 1e-3


def write(path: str | os.PathLike[str], built: Built) -> None:
    config, scalers, learner = built
    math, suffix = learner.runner.math, learner.runner.export_suffix
    if re.findall(r"\.[a-zA-Z]\w*$|$", Path(path).name)[0] != suffix:
        kind = f"a file that ends in {suffix}" if suffix else "a folder, so leave out the ending"
        raise ValueError(
            f"{os.fspath(path)}: this backend's policy is {kind}. For another format, load the "
            "model on that backend."
        )
    numbers: Any = [
        (x.center, x.factor, x.spread) for x in (*scalers.observations, scalers.actions) if x
    ]

    lost = max(np.abs(center * factor).max() for center, factor, _ in numbers)
    if (lost := lost * np.finfo(config.dtype).eps) > _NOTICEABLE:
        warnings.warn(
            f"the policy takes its inputs in {config.dtype}, where a feature is so far from 0 that "
            f"rounding moves it by {lost:.0e} of its spread. Center it, or train in float64.",
            OptiframeWarning,
            stacklevel=3,
        )

    def policy(params: Any, buffers: Any, constants: Any, *arguments: Any) -> Array:
        observations, actions, returns, timesteps, masks = arguments

        def real(x: Array) -> Array:
            return math.where(masks[(..., *[None] * (len(x.shape) - 2))], x, 0)

        given = parts_of(observations) if config.discrete else (*parts_of(observations), actions)
        pairs = zip(given, constants, strict=True)
        scaled = [(x - center) * factor for x, (center, factor, _) in pairs]
        actions = actions if config.discrete else scaled.pop()
        timesteps = math.where(timesteps > config.max_timestep, config.max_timestep, timesteps)
        inputs = Batch(
            joined([*map(real, scaled)], config.form),
            real(actions),
            real(returns * scalers.reward_scale),
            real(timesteps),
            masks,
        )
        outputs = learner.outputs(params, buffers, inputs)
        center, _, spread = constants[-1]
        return outputs if config.discrete else center + spread * outputs

    constants = [[np.asarray(x, config.dtype) for x in each] for each in numbers]
    learner.runner.export(policy, constants, tuple(learner.example()), Path(path))
