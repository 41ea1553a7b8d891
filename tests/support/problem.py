"""A fixed optimization problem, and the measure that parity is judged by."""

import numpy as np

from optiframe.rules import RULES
from optiframe.solvers import LossRule

GRADIENT_RULES = {name: rule for name, rule in RULES.items() if not issubclass(rule, LossRule)}
WITHOUT_CALLS = sorted({*GRADIENT_RULES} - {"muon", "normuon", "soap"})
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
FURTHER_STAGES = {
    "adaptive_clip": {"value": 0.5, "bare_outputs": "last"},
    "centralize": {"bare_outputs": "first"},
    "gradient_noise": 0.1,
    "cautious": True,
    "clip_update": 0.2,
}
ONE_PASS_STAGES = [
    {"adaptive_clip": {"value": 0.5, "per_tensor": True}, "gradient_noise": 0.1},
    {"cautious": True, "clip_update": {"value": 0.01, "mode": "value"}},
]


def full_chain(rule):
    """As much of `FULL_CHAIN` as the rule accepts."""
    chain = {key: value for key, value in FULL_CHAIN.items() if key not in rule.refuses}
    return {"name": rule.name, **chain} | ({"lr": 0.02} if rule.name == "rprop" else {})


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


def low_rank_iteration(rank, triples):
    """A float32 gradient of this rank, and what Newton-Schulz steps with `triples` make of it."""
    rng = np.random.default_rng(0)
    gradient = np.float32(rng.normal(size=(32, rank)) @ rng.normal(size=(rank, 128)))
    # The iteration acts on each singular value alone.
    left, values, right = np.linalg.svd(np.float64(gradient), full_matrices=False)
    values /= np.linalg.norm(values)
    for a, b, c in triples:
        values = a * values + b * values**3 + c * values**5
    return gradient, (left * values) @ right
