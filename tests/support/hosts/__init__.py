"""One small, seeded training job for each host, and the two checks that all of them must pass.

A job is a class in one of this package's modules, with:

- `STOCK`, a spec equal to the optimizer that it uses when its `spec` is None;
- `UPDATES`, how many updates `run` makes;
- `run(spec, folder=None)`, which trains, saves to `folder` halfway, and trains on;
- `resume(spec, folder)`, which loads from `folder` and does the second half.

Both return an `Outcome`.
"""

import contextlib
import dataclasses
import os
import pkgutil
import subprocess
import sys
from collections.abc import Callable, Sequence

import numpy as np

import support

# The jobs save between two of lookahead's pulls, and before the schedule ends.
FULL_CHAIN = {
    "name": "adamw",
    "lr": {"schedule": "cosine", "peak": 0.01, "warmup_steps": 2, "steps": 40},
    "clip_norm": 0.3,
    "weight_decay": {"value": 0.1, "mode": "decoupled", "exclude": ["bias"]},
    "lookahead": {"period": 3},
    "moving_average": {"decay": 0.9},
}
AUTO_CHAIN = FULL_CHAIN | {
    "lr": {"schedule": "cosine", "peak": 0.01, "warmup_ratio": 0.2, "steps": "auto"},
    "betas": [{"schedule": "linear", "start": 0.9, "end": 0.5, "steps": 3, "unit": "epochs"}, 0.99],
    "groups": [{"match": "bias", "lr_scale": 2}],
}
"""For the adapters, which give the length and count the epochs."""


def written_out(spec, steps):
    return spec | {"lr": spec["lr"] | {"steps": steps}}


def flat(arrays):
    return np.concatenate([support.to_numpy(x).ravel() for x in arrays])


@dataclasses.dataclass
class Outcome:
    params: Sequence
    optimizers: Sequence

    def weights(self):
        return flat(self.params)

    def average(self):
        with contextlib.ExitStack() as stack:
            for optimizer in self.optimizers:
                stack.enter_context(optimizer.averaged())
            return self.weights()

    def metrics(self):
        return [optimizer.metrics for optimizer in self.optimizers]


@dataclasses.dataclass
class PureOutcome(Outcome):
    """For optax, whose state is apart from the optimizer."""

    average: Callable = None
    metrics: Callable = None


def load(name):
    return pkgutil.resolve_name(f"{__name__}.{name}")()


def summary(outcome):
    metrics = outcome.metrics()
    return {
        "average": outcome.average(),
        "weights": outcome.weights(),
        **{name: np.array([float(m[name]) for m in metrics]) for name in ("step", "lr")},
    }


def check_stock_run(name):
    job = load(name)
    stock, ours = job.run(None).weights(), job.run(job.STOCK)
    np.testing.assert_allclose(ours.weights(), stock, rtol=0, atol=1e-5)
    assert {int(metrics["step"]) for metrics in ours.metrics()} == {job.UPDATES}


def check_resuming(names, root, subtests):
    """Imports take most of the time, so one new process resumes all the jobs."""
    expected = {}
    for name in names:
        (root / name).mkdir()
        with subtests.test(f"{name} trains and saves"):
            expected[name] = summary(load(name).run(FULL_CHAIN, root / name))
    environment = os.environ | {"PYTHONPATH": str(support.ROOT / "tests")}
    command = [sys.executable, "-m", __name__, root, *expected]
    done = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    for name, unbroken in expected.items():
        with subtests.test(f"{name} resumes"), np.load(root / name / "resumed.npz") as resumed:
            assert set(unbroken["step"]) == {load(name).UPDATES}
            assert np.abs(unbroken["average"] - unbroken["weights"]).max() > 1e-3
            slack = 0 if "Adapted" in name else 1e-6
            for key, value in unbroken.items():
                np.testing.assert_allclose(resumed[key], value, rtol=0, atol=slack, err_msg=key)
