"""One problem for every distributed engine, and its single-device run in NumPy.

Each engine's module is a script, because devices are fixed when a framework starts. For each case
it loads `start`, makes the calls `FIRST`, saves `middle`, makes the calls `REST` and saves `end`.
"""

import os
import subprocess
import sys
import warnings

import numpy as np
import pytest

import optiframe
import support
from optiframe.base.trees import flatten

CHAIN = {
    "lr": {"schedule": "cosine", "peak": 0.05, "steps": 10},
    "clip_norm": 0.5,
    "weight_decay": {"value": 0.1, "exclude": ["bias"]},
    "lookahead": {"period": 2},
    "moving_average": {"decay": 0.5},
}
SPECS = {
    "adamw": {"name": "adamw", **CHAIN},
    "lamb": {"name": "lamb", **CHAIN},
    "muon": {"name": "muon", **CHAIN},
    "adafactor": {"name": "adafactor", **CHAIN},
    "soap": {"name": "soap", "precondition_frequency": 2, **CHAIN},
    "sgd": {"name": "sgd", "lr": 0.1, "clip_norm": {"value": 0.1, "per_tensor": True}},
    "accumulating": {"name": "nadam", "accumulate": 3},
}
FIRST, REST = range(4), range(4, 9)
WIDTHS = (4, 6, 1)  # With one output, the second rank's shards of the last layer are empty.


def batch(call):
    """Inputs, targets, and the factor of fc1's last bias in the loss.

    In one call that factor is infinite, so one element of one shard of the gradient is.
    """
    rng = np.random.default_rng(call)
    poison = np.inf if call == 2 else 0.0
    return rng.normal(size=(8, WIDTHS[0])), rng.normal(size=(8, WIDTHS[2])), poison


def gradients(params, call):
    """Of mean((tanh(x W1 + b1) W2 + b2 - y)^2) + poison b1[-1], on the whole batch."""
    (x, y, poison), fc1, fc2 = batch(call), params["fc1"], params["fc2"]
    hidden = np.tanh(x @ fc1["kernel"] + fc1["bias"])
    outer = 2 * (hidden @ fc2["kernel"] + fc2["bias"] - y) / y.size
    inner = outer @ fc2["kernel"].T * (1 - hidden**2)
    bias = inner.sum(0)
    bias[-1] += poison
    return {
        "fc1": {"kernel": x.T @ inner, "bias": bias},
        "fc2": {"kernel": hidden.T @ outer, "bias": outer.sum(0)},
    }


def first_params():
    rng = np.random.default_rng(100)
    shapes = {"fc1": WIDTHS[:2], "fc2": WIDTHS[1:]}
    return {
        name: {"kernel": rng.normal(size=shape), "bias": rng.normal(size=shape[1])}
        for name, shape in shapes.items()
    }


def single_device(case, calls=(), path=None):
    optimizer = optiframe.Optimizer(SPECS[case], first_params())
    if path:
        optimizer.load(path)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "skipped an update")
        for call in calls:
            optimizer.step(gradients(optimizer.params, call))
    return optimizer


def launch(engine, folder, **environment):
    environment["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    for case in SPECS:
        single_device(case).save(folder / f"{case}-start", params=True)
    paths = os.pathsep.join(filter(None, [str(support.ROOT / "tests"), os.getenv("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "-m", f"support.devices.{engine}"],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": paths, **environment},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return folder


def assert_is_the_whole_run(case, path, calls=()):
    """The state in `path`, after `calls` more, is that of the single-device run."""
    actual, expected = single_device(case, calls, path), single_device(case, [*FIRST, *REST])
    assert actual.metrics == pytest.approx(expected.metrics, rel=1e-9)
    assert actual.metrics["skipped"] == 1
    for view in ["params", "average"] if "moving_average" in SPECS[case] else ["params"]:
        found = flatten(getattr(actual, view))
        for name, value in flatten(getattr(expected, view)).items():
            np.testing.assert_allclose(found[name], value, rtol=0, atol=1e-9, err_msg=name)
