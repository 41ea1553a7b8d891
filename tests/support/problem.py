"""A fixed optimization problem, and the measure that parity is judged by."""

import numpy as np

from optiframe.rules import RULES

ELEMENT_WISE = sorted(set(RULES) - {"muon", "soap", "adafactor", "lazyadam"})
SHAPES = {"w": (5, 7), "b": (7,), "s": ()}

FULL_CHAIN = {
    "lr": {"schedule": "cosine", "peak": 0.02, "warmup_steps": 10, "steps": 180, "end": 0.002},
    "clip_norm": 6.5,
    "clip_value": 2.0,
    "weight_decay": {"value": 0.05, "mode": "decoupled", "exclude": ["bias"]},
    "lookahead": {"period": 4, "step_size": 0.6},
    "moving_average": {"decay": 0.9},
    "groups": [{"match": "other", "lr_scale": 0.5}],
    "accumulate": 2,
}


def full_chain(rule):
    """Every stage that the rule accepts."""
    chain = {key: value for key, value in FULL_CHAIN.items() if key not in rule.refuses}
    return {"name": rule.name, **chain}


def draw(steps, shapes=SHAPES, seed=0):
    """Initial values and gradients, all exact in float32."""
    rng = np.random.default_rng(seed)

    def sample(shift):
        values = {name: rng.normal(shift, 1, shape) for name, shape in shapes.items()}
        return {name: np.asarray(np.float32(x), np.float64) for name, x in values.items()}

    return sample(0.0), [sample(0.3) for _ in range(steps)]


def flat(tree):
    return np.concatenate([np.ravel(tree[name]) for name in sorted(tree)])


def relative_error(result, expected, start):
    """The distance from `expected`, as a share of the distance that it travelled."""
    travelled = np.linalg.norm(flat(expected) - flat(start))
    assert travelled > 0
    return np.linalg.norm(flat(result) - flat(expected)) / travelled
