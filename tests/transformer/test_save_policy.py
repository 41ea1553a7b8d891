"""The exported policy, in a process that cannot import optiframe, against `predict`."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import optiframe
from optiframe.transformer.batch import mapped
from support import transformer as dt

FORMATS = {
    "torch": (
        ".pt2",
        "import torch\n"
        "def load(path):\n"
        "    policy = torch.export.load(path).module()\n"
        "    tensors = lambda x: torch.utils._pytree.tree_map(torch.tensor, x)\n"
        "    return lambda *x: policy(*tensors(x)).detach()\n",
    ),
    "keras": ("", "import tensorflow as tf\nload = tf.saved_model.load\n"),
    "jax": (
        ".jax",
        "import jax\nload = lambda path: jax.export.deserialize(open(path, 'rb').read()).call\n",
    ),
}
RUN = """
import pickle, sys, numpy
sys.modules.update({f"optiframe{x}": None for x in ("", "_torch", "_keras", "_jax")})
cases = pickle.load(open(sys.argv[1], "rb"))
pickle.dump([numpy.asarray(load(path)(*x)) for path, x in cases], open(sys.argv[1], "wb"))
"""


def arguments(batch, framework):
    """With what the padding must not pass on."""
    whole = np.int64 if framework == "torch" else np.int32
    observations = mapped(lambda x: x.astype(np.float32), batch).observations
    actions = batch.actions.astype(np.float32 if batch.actions.dtype.kind == "f" else whole)
    returns = np.where(batch.masks, batch.returns_to_go, np.nan).astype(np.float32)
    return observations, actions, returns, batch.timesteps.astype(whole), batch.masks


@pytest.mark.long
def test_it_runs_without_optiframe(framework, tmp_path):
    (suffix, loader), cases, expected = FORMATS[framework], [], []
    for name, data, options in [
        ("built-in", dt.seeing(), dt.FOR_SEEING),
        ("own", dt.data(discrete=False), {"network": dt.NETWORKS[framework]}),
        ("tuple", dt.data(discrete=False, as_tuple=True), {"position_encoding": "global"}),
    ][: 3 if framework == "torch" else 2]:
        model = dt.built(data, framework, **options)
        dt.scramble(model)
        model.save_policy(path := tmp_path / f"{name}{suffix}")
        for batch in (data.windows([1], 4), data.windows([0, 3, 5], 4)):
            cases.append((str(path), arguments(batch, framework)))
        expected += [model.predict(data.windows([1], 4)), model.predict(batch)]
    (file := tmp_path / "cases").write_bytes(pickle.dumps(cases))
    subprocess.run([sys.executable, "-c", loader + RUN, file], check=True, cwd=tmp_path)
    for got, wanted in zip(pickle.loads(file.read_bytes()), expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=2e-5)


@pytest.mark.long
def test_averaged_weights_and_timesteps_past_the_last(tmp_path):
    import torch

    data = dt.data()
    model = dt.model("torch", dt.ADAM | {"moving_average": {"decay": 0.9}})
    dt.fit(model, data, 3)
    model.save_policy(tmp_path / "policy.pt2", averaged=True)
    policy, batch = torch.export.load(tmp_path / "policy.pt2").module(), data.windows([10], 4)
    late = batch._replace(timesteps=batch.timesteps * 0 + 12)
    with model.optimizer.averaged():
        expected = model.predict(late)
    later = late._replace(timesteps=late.timesteps + 100)
    got = policy(*map(torch.tensor, arguments(later, "torch"))).detach()
    np.testing.assert_allclose(got, expected, atol=1e-5)
    assert np.abs(model.predict(late) - expected).max() > 1e-3


def test_another_ending_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"a file that ends in \.pt2"):
        dt.built(dt.data()).save_policy(tmp_path / "policy.onnx")
    assert not any(tmp_path.iterdir())


@pytest.mark.long
def test_a_feature_that_float32_cannot_hold_is_said(tmp_path):
    episodes = [x | {"observations": x["observations"] + 1e6} for x in dt.episodes()]
    with pytest.warns(optiframe.OptiframeWarning, match="so far from 0"):
        dt.built(optiframe.Episodes(episodes)).save_policy(tmp_path / "policy_v1.2.pt2")
