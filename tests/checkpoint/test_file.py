"""The file itself: what it holds, damage, and failed writes."""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import optiframe
from optiframe import CheckpointError
from optiframe.checkpoint import file

SPEC = {"name": "adam", "lookahead": True, "moving_average": True, "on_nonfinite": "ignore"}


@pytest.fixture
def path(tmp_path):
    optimizer = optiframe.Optimizer(SPEC, {"w": np.ones((2, 3))})
    optimizer.step({"w": np.full((2, 3), 2.0)})
    optimizer.save(tmp_path / "run.safetensors", params=True)
    return tmp_path / "run.safetensors"


def fresh():
    return optiframe.Optimizer(SPEC, {"w": np.zeros((2, 3))})


def test_safetensors_and_strict_json_alone_can_read_it(path):
    tensors = safetensors.numpy.load_file(path)
    slots = ["exp_avg", "exp_avg_sq", "slow", "average"]
    assert set(tensors) == {
        "params/w/value",
        "params/w/weight_sample",
        *(f"params/w/slots/{name}" for name in slots),
    }
    np.testing.assert_allclose(tensors["params/w/slots/exp_avg"], np.full((2, 3), 0.2))
    with safetensors.safe_open(path, "numpy") as opened:
        metadata = opened.metadata()
    header = json.loads(metadata["header"], parse_constant=pytest.fail)
    assert (metadata["optiframe"], header["counters"]["step"]) == ("1", 1)
    assert optiframe.checkpoint.read_spec(path) == optiframe.Spec(SPEC)


def test_the_file_has_ordinary_permissions(path):
    (other := path.with_name("other")).touch()
    assert path.stat().st_mode == other.stat().st_mode


def test_a_header_with_arrays_and_infinities_comes_back(tmp_path):
    turned = np.arange(6.0).reshape(2, 3).T
    header = {"a": [{"b": turned}, np.array(2)], "best": np.inf, "empty": np.zeros((0, 2))}
    file.write(tmp_path / "f", "thing", header, {"a/0/b": np.array([True])})
    np.testing.assert_equal(file.read(tmp_path / "f", "thing"), (header, {"a/0/b": [True]}))


def test_every_truncation_is_refused(path):
    whole, optimizer = path.read_bytes(), fresh()
    for length in [*range(0, len(whole), 7), len(whole) - 1]:
        path.write_bytes(whole[:length])
        with pytest.raises(CheckpointError, match="truncated"):
            optimizer.load(path)


def test_a_flipped_bit_anywhere_is_refused(path):
    whole, optimizer = path.read_bytes(), fresh()
    before = optimizer.state_dict(params=True)
    for position, byte in enumerate(whole):
        path.write_bytes(whole[:position] + bytes([byte ^ 1]) + whole[position + 1 :])
        with pytest.raises(CheckpointError):
            optimizer.load(path)
    np.testing.assert_equal(optimizer.state_dict(params=True), before)


def test_other_files_are_told_apart(path, monkeypatch):
    safetensors.numpy.save_file({"w": np.ones(1)}, path)
    with pytest.raises(CheckpointError, match="optiframe did not write it"):
        fresh().load(path)
    file.write(path, "ensemble", {}, {})
    with pytest.raises(CheckpointError, match="saved ensemble, not a saved optimizer"):
        fresh().load(path)
    with monkeypatch.context() as newer:
        newer.setattr(file, "FORMAT", 2)
        fresh().save(path)
    with pytest.raises(CheckpointError, match=r"format 2.*upgrade"):
        fresh().load(path)
    with pytest.raises(FileNotFoundError):
        fresh().load(path.with_name("absent"))


def test_a_spec_with_a_callable_is_left_out(tmp_path):
    first, second = (optiframe.Optimizer({"name": "sgd", "lr": lambda n: n + 1}, 0.0) for _ in "ab")
    first.step(1.0)
    first.save(tmp_path / "f", params=True)
    second.load(tmp_path / "f")
    assert second.step(1.0) == -3
    with pytest.raises(CheckpointError, match="callable"):
        optiframe.checkpoint.read_spec(tmp_path / "f")


# A limit on file size fails a write halfway. Python ignores its signal, which otherwise kills.
WRITER = """
import resource, signal, sys, numpy, optiframe
optimizer = optiframe.Optimizer("adam", numpy.ones(10_000))
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
try:
    optimizer.save(sys.argv[1])
except OSError:
    sys.exit(7)
"""


@pytest.mark.parametrize(
    ("handler", "status"), [("SIG_IGN", 7), ("SIG_DFL", -signal.SIGXFSZ)], ids=["full disk", "kill"]
)
def test_a_write_that_fails_halfway_leaves_the_previous_file(path, handler, status):
    whole = path.read_bytes()
    assert subprocess.run([sys.executable, "-c", WRITER, path, handler]).returncode == status
    assert path.read_bytes() == whole
    if handler == "SIG_IGN":
        assert list(path.parent.iterdir()) == [path]
