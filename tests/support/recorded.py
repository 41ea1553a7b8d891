"""Trajectories recorded from five libraries, and the dialect dict that each case stands for.

Each library ran eagerly in float64 on one problem: `w` (3x4) and `b` (4) under 50 fixed gradients.
A case has the class, its keywords, any schedule and wrappers (innermost first), and the 16
values after updates 1, 2, 10 and 50, to 14 digits. `atol` is 1e-11 unless the library rounds a
constant to float32. In a `sparse` case, w's gradient holds only the problem's `rows`.
`support.recording` records them.
"""

import json

import numpy as np

from support import ROOT

FOLDER = ROOT / "tests" / "data" / "recorded"
PROBLEM = json.loads((FOLDER / "problem.json").read_text())
START = {name: np.array(PROBLEM[name]) for name in "wb"}
LIBRARIES = ("torch", "keras", "keras2", "tfa", "optax")
CASES = [
    {"dialect": library, **case}
    for library in LIBRARIES
    for case in json.loads((FOLDER / f"{library}.json").read_text())["cases"]
]


def label(case):
    return f"{case['dialect']}/{case['id']}"


def gradients(case):
    for grad, rows in zip(PROBLEM["grads"], PROBLEM["rows"], strict=True):
        present = np.isin(range(3), rows)[:, None] if case.get("sparse") else True
        yield {"w": np.array(grad["w"]) * present, "b": np.array(grad["b"])}


def spec_of(case):
    dialect = case["dialect"]
    spec = {"dialect": dialect, "name": case["class"], **case["kwargs"]}
    if schedule := case.get("schedule"):
        key = "lr_scheduler" if dialect == "torch" else "learning_rate"
        spec[key] = {"name": schedule["name"], **schedule["kwargs"]}
    for wrapper in case.get("wrappers", ()):
        spec |= _stage(wrapper["class"], wrapper["kwargs"])
    return spec


def _stage(name, keywords):
    match name:
        case "clip_grad_norm_" | "clip_by_global_norm" | "tf.clip_by_global_norm":
            return {"clip_norm": next(iter(keywords.values()))}
        case "clip_grad_value_" | "clip":
            return {"clip_value": next(iter(keywords.values()))}
        case "add_decayed_weights":
            return {"weight_decay": {"value": keywords["weight_decay"], "mode": "l2"}}
        case "extend_with_decoupled_weight_decay":
            return {"weight_decay": {"value": keywords["weight_decay"], "mode": "unscaled"}}
        case "Lookahead" | "lookahead":
            return {"lookahead": keywords}
        case "MovingAverage":
            return {"moving_average": keywords}
        case "ema":
            return {"moving_average": {"debias": True, **keywords}}
        case "AveragedModel" if "multi_avg_fn" in keywords:
            decay = keywords["multi_avg_fn"]["kwargs"].get("decay", 0.999)
            return {"moving_average": {"decay": decay, "init": "first"}}
        case "AveragedModel":
            return {"moving_average": {"equal_weight": True}}
    raise KeyError(name)


def check(case, step, params, key="checkpoints"):
    """Compare with the record, if this update has one."""
    if expected := case.get(key, {}).get(str(step)):
        values = np.concatenate([np.ravel(params[name]) for name in "wb"])
        np.testing.assert_allclose(
            values, expected, rtol=0, atol=case["atol"], err_msg=f"{key} {step}"
        )
