import copy
import csv
import os
import pickle
import signal
import socket
import subprocess
import sys

import gymnasium
import numpy as np
import pytest

import optiframe
import support
from optiframe import CheckpointError, DecisionTransformer
from optiframe.checkpoint import file
from support import transformer as dt

DATA = dt.data()
SAVED = support.ROOT / "tests" / "data" / "decision-transformer-1.safetensors"
RUN = {"n_steps_per_epoch": 4, "checkpoint_interval": 3, "resume": True}


def interrupt_at(last):
    def callback(model, epoch, step):
        if step == last:
            raise KeyboardInterrupt

    return callback


def interrupted(model, folder, at=9, **options):
    with pytest.raises(KeyboardInterrupt):
        dt.fit(model, DATA, 11, folder=folder, callback=interrupt_at(at), **RUN | options)
    return model


def python(code, *arguments, **variables):
    prelude = "import os, sys\nfrom support import transformer as dt\n"
    env = os.environ | {"PYTHONPATH": str(support.ROOT / "tests")} | variables
    return subprocess.Popen([sys.executable, "-c", prelude + code, *map(str, arguments)], env=env)


def exit_codes(*processes):
    try:
        return [process.wait(timeout=600) for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.long
def test_an_interrupted_run_ends_where_a_whole_one_does(framework, tmp_path):
    """From the middle of an epoch, with dropout, a schedule, slow weights and sampled rollouts."""
    schedule = {"schedule": "cosine", "peak": 0.02, "warmup_steps": 2, "steps": 11}
    spec = {"name": "sgd", "momentum": 0.9, "lr": schedule}
    if framework == "torch":  # The others would spend most of this test compiling them.
        spec = {"name": "adam", "lr": schedule, "lookahead": {"period": 4}, "moving_average": True}
    options = {"eval_env": gymnasium.make("CartPole-v1"), "eval_target_return": 5}
    options |= {"eval_episodes": 1, "folder": tmp_path, **RUN}
    whole, resumed = dt.model(framework, spec), dt.model(framework, spec)
    expected = dt.fit(whole, DATA, 11, **options)
    metrics = (tmp_path / "metrics.csv").read_text()
    for step in (9, 11):  # The tables now reach past the last checkpoint.
        (tmp_path / f"checkpoint_{step}.safetensors").unlink()
    steps = []
    history = dt.fit(resumed, DATA, 11, callback=lambda *call: steps.append(call[2]), **options)
    assert steps == [7, 8, 9, 10, 11]
    np.testing.assert_equal(*(m.optimizer.state_dict(params=True) for m in (resumed, whole)))
    assert (tmp_path / "metrics.csv").read_text() == metrics
    assert history[0] == expected[0]


def test_a_killed_process_resumes(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    code = f"""
def kill(model, epoch, step):
    if step == 9:
        os.kill(os.getpid(), {signal.SIGKILL:d})
options = dict(folder=sys.argv[1], callback=kill, tensorboard=True, **{RUN})
dt.fit(dt.model(optimizer=None), dt.data(), 11, **options)
"""
    assert exit_codes(python(code, tmp_path)) == [-signal.SIGKILL]
    whole, resumed = dt.model(optimizer=None), dt.model(optimizer=None)
    dt.fit(whole, DATA, 11)
    history = dt.fit(resumed, DATA, 11, folder=tmp_path, tensorboard=True, **RUN)
    dt.assert_same_weights(resumed, whole)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in events] == [4, 8, 11]
    again = dt.model(optimizer=None)  # A finished run has nothing left to do.
    assert dt.fit(again, DATA, 11, folder=tmp_path, callback=pytest.fail, **RUN) == history
    dt.assert_same_weights(again, whole)


@pytest.mark.usefixtures("float64")
@pytest.mark.long
def test_a_run_goes_from_backend_to_backend(tmp_path):
    def model(backend):
        return dt.model(backend, None, lr=0.01, dtype="float64", **dt.NO_DROPOUT)

    whole, last = model("torch"), model("torch")
    dt.fit(whole, DATA, 11)
    for backend, step in (("torch", 4), ("keras", 7), ("jax", 10)):
        interrupted(model(backend), tmp_path, step)
    assert DecisionTransformer.load(tmp_path).backend == "jax"
    dt.fit(last, DATA, 11, folder=tmp_path, **RUN)
    dt.assert_same_weights(last, whole, atol=1e-10)


def test_the_interrupted_model_itself_resumes(tmp_path):
    whole, model = dt.model(), interrupted(dt.model(), tmp_path)
    dt.fit(whole, DATA, 13)
    dt.fit(model, DATA, 13, folder=tmp_path, **RUN)  # A run with its own spec may be extended.
    dt.assert_same_weights(model, whole)
    with (tmp_path / "metrics.csv").open() as table:
        assert [row["step"] for row in csv.DictReader(table)] == ["4", "8", "12", "13"]


def test_a_run_without_a_checkpoint_starts_again(tmp_path):
    with pytest.raises(CheckpointError, match="no checkpoint yet"):
        dt.fit(interrupted(dt.model(), tmp_path, at=2), DATA, 11, folder=tmp_path, **RUN)
    assert len(dt.fit(dt.model(), DATA, 11, folder=tmp_path, **RUN)) == 3


def test_somebody_elses_config_is_not_overwritten(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(FileExistsError, match="not this model's run"):
        dt.fit(dt.model(), DATA, 1, folder=tmp_path, resume=True)
    assert (tmp_path / "config.json").read_text() == "{}"


@pytest.mark.parametrize(
    ("settings", "data", "n_steps", "message"),
    [
        ({}, dt.data(seed=1), 11, "other data"),
        ({"seed": 1}, DATA, 11, "seed was 0 and is now 1"),
        ({"optimizer": dt.ADAM | {"lr": 0.5}}, DATA, 11, "optimizer.lr was 0.01 and is now 0.5"),
        ({}, DATA, 5, "it has had 6 steps"),
    ],
)
def test_another_run_is_not_resumed(settings, data, n_steps, message, tmp_path):
    interrupted(dt.model(), tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(CheckpointError, match=message):
        dt.fit(dt.model(**settings), data, n_steps, folder=tmp_path, **RUN)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_saved_model_needs_no_data_and_trains_on(framework, tmp_path):
    data = dt.data(discrete=False, as_tuple=True)
    model, batch = dt.model(observation_scaler=["standard", "pixel"]), data.sample(5, 4, seed=0)
    dt.fit(model, data, 3)
    model.save(tmp_path / "model.safetensors")
    loaded = DecisionTransformer.load(tmp_path / "model.safetensors", framework)
    assert (loaded.optimizer.backend, loaded.step, loaded.config) == (framework, 3, model.config)
    dt.assert_same_weights(loaded, model)
    np.testing.assert_allclose(loaded.predict(batch), model.predict(batch), atol=1e-5)


def test_format_1_still_loads_and_resumes(tmp_path):
    """A checkpoint after step 3 of 5, and what that model predicted when it was saved."""
    model = DecisionTransformer.load(SAVED)
    episode = {"observations": [[0.0, 1], [2, 3], [5, 4]], "actions": [-2.0, 0.5, 3]}
    data = optiframe.Episodes([episode | {"rewards": [1, 2, 3]}])
    assert (model.step, model.optimizer.metrics["step"]) == (3, 3)
    scaled = (data.observations - data.observations.mean(0)) / data.observations.std(0)
    window = scaled, np.array([[-1.0], [0], [1]]), np.array([6, 5, 3]) / 6, [1, 2, 3]
    expected = 0.5 + 2.5 * dt.reference(dt.weights(model), model.config, *window)
    np.testing.assert_allclose(model.predict(data.windows([2], 3))[0], expected, atol=1e-5)
    np.testing.assert_allclose(expected[:, 0], [-1.157826, -0.293647, 2.154993], atol=1e-5)
    (tmp_path / "checkpoint_3.safetensors").write_bytes(SAVED.read_bytes())
    history = dt.fit(model, data, 5, n_steps_per_epoch=2, folder=tmp_path, resume=True)
    assert [row["step"] for row in history] == [2, 4, 5]


def test_files_that_do_not_hold_a_model_are_refused(tmp_path):
    path, load = tmp_path / "model.safetensors", DecisionTransformer.load
    with pytest.raises(FileNotFoundError, match="holds no checkpoint"):
        load(tmp_path)
    path.write_bytes(SAVED.read_bytes()[:-9])
    with pytest.raises(CheckpointError, match="truncated"):
        load(path)
    dt.built(DATA).optimizer.save(path)
    with pytest.raises(CheckpointError, match="not a saved decision transformer"):
        load(path)
    header, _ = file.read(SAVED, "decision transformer")
    for change, message in [({"format": 3}, "upgrade optiframe"), ({"spec": "adam"}, "damaged")]:
        file.write(path, "decision transformer", header | change, {})
        with pytest.raises(CheckpointError, match=message):
            load(path)


@pytest.mark.long
def test_two_ranks_of_torchrun_train_as_one_process_and_only_one_writes(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(f"""
import os, sys
from optiframe.transformer import saving
from support import transformer as dt
folder, rank = sys.argv[1], int(os.environ["RANK"])
written, rows, write = [], [], saving.write
saving.write = lambda path, saved: (written.append(path), write(path, saved))
for n_steps in (5, 11):
    model = dt.model(dtype="float64", batch_size=7, **dt.NO_DROPOUT)
    dt.fit(model, dt.data(), n_steps, folder=f"{{folder}}/run", logger=rows.append, **{RUN})
assert (len(written), len(rows)) == ((0, 0) if rank else (5, 4))
model.save(f"{{folder}}/{{rank}}.safetensors")
""")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    torchrun = "from torch.distributed.run import main; main()"
    assert exit_codes(python(torchrun, *flags, script, tmp_path, GLOO_SOCKET_IFNAME="lo")) == [0]
    alone = dt.model(dtype="float64", batch_size=7, **dt.NO_DROPOUT)
    history = dt.fit(alone, DATA, 11, n_steps_per_epoch=4)
    for name in ("0.safetensors", "1.safetensors", "run"):
        dt.assert_same_weights(DecisionTransformer.load(tmp_path / name), alone, atol=1e-9)
    with (tmp_path / "run" / "metrics.csv").open() as table:
        losses = {row["step"]: float(row["loss"]) for row in csv.DictReader(table)}
    assert list(losses) == ["4", "5", "8", "11"]
    assert losses["11"] == pytest.approx(history[-1]["loss"], abs=1e-12)


@pytest.mark.parametrize("backend", ["keras", "jax"])
def test_other_backends_refuse_to_run_as_several_ranks(backend, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="only the torch backend"):
        dt.built(DATA, backend)


@pytest.mark.parametrize("keras_backend", ["torch", "jax"])
@pytest.mark.long
def test_keras_trains_on_its_other_backends(keras_backend, tmp_path):
    code = """
import numpy as np
data, spec = dt.data(), {"name": "sgd", "lr": 0.5}
ours, theirs = (dt.built(data, backend, spec, **dt.NO_DROPOUT) for backend in ("keras", "torch"))
for model in (ours, theirs):
    dt.fit(model, data, 3)
dt.assert_same_weights(ours, theirs, atol=1e-4)
batch = data.sample(6, 4, seed=0)
np.testing.assert_allclose(ours.predict(batch), theirs.predict(batch), atol=1e-4)
theirs.save(path)
loaded = type(ours).load(path, "keras")
np.testing.assert_allclose(loaded.predict(batch), theirs.predict(batch), atol=1e-4)
"""
    code = f"path = {str(tmp_path / 'model.safetensors')!r}{code}"
    assert exit_codes(python(code, KERAS_BACKEND=keras_backend)) == [0]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.long
def test_a_copy_goes_on_alone(framework, clone):
    model = dt.model(framework, dt.ADAM | {"moving_average": True}, network=dt.NETWORKS[framework])
    dt.fit(model, DATA, 2)
    if framework == "torch":
        model.network.hidden.requires_grad_(False)
    twin = clone(model)
    dt.fit(twin, DATA, 2)
    assert (model.step, twin.step) == (2, 4)
    dt.fit(model, DATA, 2)
    dt.assert_same_weights(twin, model)
    with model.optimizer.averaged(), pytest.raises(RuntimeError, match="inside"):
        clone(model)


def test_a_schedule_in_epochs_goes_on_after_an_interruption(tmp_path):
    lr = {"schedule": "exponential", "peak": 0.04, "rate": 0.5, "unit": "epochs"}
    first, second = (dt.model("torch", {"name": "sgd", "lr": lr}) for _ in "12")
    interrupted(first, tmp_path, at=7)
    history = dt.fit(second, DATA, 11, folder=tmp_path, **RUN)
    assert [row["lr"] for row in history] == pytest.approx([0.04, 0.02, 0.01])
