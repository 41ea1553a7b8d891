import csv
import json
import random

import gymnasium
import numpy as np
import pytest

import optiframe
from support import transformer as dt

DATA, CONTINUOUS = dt.data(), dt.data(discrete=False, size=1)
AVERAGED = dt.ADAM | {"moving_average": {"decay": 0.9}}


def table(path):
    with path.open() as file:
        return [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]


@pytest.mark.parametrize(
    ("options", "ends"), [({"n_steps_per_epoch": 10}, [10, 20, 25]), ({}, [25])]
)
def test_exactly_n_steps_are_run(options, ends, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, calls, logged = dt.model(), [], []
    history = dt.fit(
        model, DATA, 25, callback=lambda *call: calls.append(call), logger=logged.append, **options
    )
    assert model.step == model.optimizer.metrics["step"] == 25
    assert calls == [(model, np.searchsorted(ends, step) + 1, step) for step in range(1, 26)]
    assert [row["step"] for row in history] == ends
    assert logged == history
    assert list(tmp_path.iterdir()) == []


def test_an_epochs_loss_is_the_mean_of_its_steps_and_a_second_fit_goes_on():
    single, paired = dt.model(), dt.model()
    losses = [row["loss"] for row in dt.fit(single, DATA, 5, n_steps_per_epoch=1)]
    rows = dt.fit(paired, DATA, 3, n_steps_per_epoch=2) + dt.fit(paired, DATA, 2)
    means = [np.mean(losses[:2]), losses[2], np.mean(losses[3:])]
    assert [row["loss"] for row in rows] == pytest.approx(means)
    dt.assert_same_weights(single, paired)


def test_the_progress_bar_shows_the_running_loss(capsys):
    (row,) = dt.model().fit(DATA, 7)
    shown = capsys.readouterr().err
    assert "7/7" in shown and f"loss={row['loss']:.4g}" in shown
    dt.model().fit(DATA, 7, show_progress=False)
    assert capsys.readouterr().err == ""


def test_the_folder_holds_config_tables_events_and_checkpoints(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    model, folder = dt.model(), tmp_path / "runs" / "a"
    options = {"eval_env": gymnasium.make("CartPole-v1"), "eval_target_return": 9}
    options |= {"n_steps_per_epoch": 4, "checkpoint_interval": 3, "eval_episodes": 2}
    history = dt.fit(model, DATA, 7, folder=folder, tensorboard=True, **options)
    assert sorted(path.name for path in folder.iterdir()) == [
        *(f"checkpoint_{step}.safetensors" for step in (3, 6, 7)),
        *("config.json", "metrics.csv", "tensorboard", "timings.csv"),
    ]
    pairs = zip(table(folder / "metrics.csv"), table(folder / "timings.csv"), strict=True)
    assert [metrics | timings for metrics, timings in pairs] == history
    for row in history:
        parts = [row[f"time_{name}"] for name in ("sample", "update", "evaluate")]
        assert min(parts) > 0 and sum(parts) < row["time_total"]
    config = json.loads((folder / "config.json").read_text())
    assert optiframe.Spec(config["optimizer"]) == optiframe.Spec(dt.ADAM)
    assert config["model"]["reward_scale"] == pytest.approx(np.mean(DATA.returns_to_go**2) ** -0.5)
    events = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("loss")
    assert [(e.step, e.value) for e in events] == [
        (r["step"], np.float32(r["loss"])) for r in history
    ]
    with pytest.raises(FileExistsError, match="resume=True"):
        dt.fit(dt.model(), DATA, 7, folder=folder)
    assert len(table(folder / "metrics.csv")) == 2


def test_evaluation_uses_its_options_and_leaves_training_alone():
    env = gymnasium.make("Pendulum-v1", max_episode_steps=8)
    model, plain = dt.model(optimizer=AVERAGED), dt.model(optimizer=AVERAGED)
    asked = {"target_return": 3, "n_episodes": 2, "action_sampler": np.negative, "averaged": True}
    options = {f"eval_{name.removeprefix('n_')}": value for name, value in asked.items()}
    history = dt.fit(model, CONTINUOUS, 6, n_steps_per_epoch=3, eval_env=env, **options)
    assert history[-1]["return"] == model.evaluate(env, **asked).mean()
    others = {"target_return": 0, "n_episodes": 3, "action_sampler": None, "averaged": False}
    for name, value in (others | {"seed": 1}).items():
        assert history[-1]["return"] != model.evaluate(env, **asked | {name: value}).mean(), name
    dt.fit(plain, CONTINUOUS, 6)
    dt.assert_same_weights(model, plain)


def test_the_seed_decides_the_run_and_no_global_generator_moves():
    import torch

    def states():
        return random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()

    dt.fit(dt.model(), DATA, 1)
    before = states()
    runs = [{}, {}, {"seed": 1}, {"batch_size": 7}]
    losses = [dt.fit(dt.model(**options), DATA, 3)[0]["loss"] for options in runs]
    assert losses[0] == losses[1] and len(set(losses)) == 3
    np.testing.assert_equal(states(), before)


def test_a_schedule_may_count_real_tokens():
    spec = {"name": "sgd", "lr": {"schedule": "linear", "peak": 1, "steps": 100, "unit": "tokens"}}
    model, rates = dt.built(DATA, optimizer=spec), []
    for _ in range(3):
        model.update(DATA.windows([0, 1, 10], 4))  # 1 + 2 + 4 real steps.
        rates.append(model.optimizer.metrics["lr"])
    assert rates == pytest.approx([1, 0.93, 0.86])


def test_training_past_the_default_schedule_warns():
    model = dt.model(optimizer=None)
    dt.fit(model, DATA, 3)
    with pytest.warns(optiframe.OptiframeWarning, match="schedule ended after 3 steps"):
        (row,) = dt.fit(model, DATA, 2)
    assert row["lr"] == pytest.approx(6e-5)


def evaluated_in(name):
    return {"eval_env": gymnasium.make(name), "eval_target_return": 1}


CARTPOLE = evaluated_in("CartPole-v1")


@pytest.mark.parametrize(
    ("data", "settings", "options", "message"),
    [
        (DATA, {"max_timestep": 11}, {}, "episode 4 has 12 steps, but max_timestep is 11"),
        (DATA, {}, {"eval_env": CARTPOLE["eval_env"]}, "eval_env needs eval_target_return"),
        (DATA, {}, {"eval_target_return": 0}, "eval_target_return needs eval_env"),
        (DATA, {}, CARTPOLE | {"eval_target_return": np.nan}, "eval_target_return: got nan"),
        (DATA, {}, evaluated_in("Pendulum-v1"), "action space is Box.* 2 discrete actions"),
        (DATA, {}, evaluated_in("Acrobot-v1"), "pass n_actions=3"),
        (DATA, {}, evaluated_in("Blackjack-v1"), "observation space Tuple.* does not fit"),
        (dt.data(size=3), {}, CARTPOLE, r"Discrete\(2\), but the data has 3 discrete actions$"),
        (CONTINUOUS, {}, CARTPOLE, "must be recorded as integers"),
        (dt.data(discrete=False), {}, evaluated_in("Pendulum-v1"), r"actions of shape \(2,\)"),
        (CONTINUOUS, {}, evaluated_in("MountainCarContinuous-v0"), "data has actions from"),
        (CONTINUOUS, {"action_scaler": None}, {}, "tanh ends at 1"),
        (DATA, {"observation_scaler": ["pixel", None]}, {}, "got 2 scalers"),
        (DATA, {}, CARTPOLE | {"eval_action_sampler": "identity"}, "need greedy or softmax"),
        (DATA, {}, CARTPOLE | {"eval_averaged": True}, "add moving_average"),
        (DATA, {}, {"n_steps_per_epoch": 0}, "n_steps_per_epoch: got 0"),
        (DATA, {}, {"checkpoint_interval": 0}, "checkpoint_interval: got 0"),
        (DATA, {}, {"folder": None, "resume": True}, "resume needs folder"),
        (DATA, {"optimizer": {"name": "sgd", "lr": lambda n: 0.1}}, {}, "cannot be saved"),
        (DATA, {"backend": "jax", "device": "cpu"}, {}, "device is for the torch backend"),
    ],
)
def test_mistakes_are_refused_before_anything_happens(data, settings, options, message, tmp_path):
    model = dt.model(**settings)
    with pytest.raises(ValueError, match=message):
        dt.fit(model, data, 5, **{"folder": tmp_path / "run"} | options)
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(RuntimeError, match="call fit or build first"):
        model.predict(data.sample(1, 1))


EPISODIC = {"name": "sgd", "lr": {"schedule": "linear", "peak": 1, "steps": 9, "unit": "episodes"}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backend": "troch"}, "Did you mean 'torch'"),
        ({"heads": 3}, r"width \(8\) must be a multiple of heads \(3\)"),
        ({"context_size": 0}, "context_size: got 0"),
        ({"residual_dropout": 1}, "residual_dropout: got 1"),
        ({"observation_scaler": "standart"}, "Did you mean 'standard'"),
        ({"reward_scale": 0}, "reward_scale: got 0"),
        ({"lr": 0.1}, "put yours in the spec"),
        ({"optimizer": EPISODIC}, "lr.unit"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        dt.model(**settings)


def test_the_device_is_used():
    with pytest.raises(NotImplementedError, match="meta tensor"):
        dt.built(DATA, device="meta")


def test_build_needs_the_default_schedules_length_and_happens_once():
    with pytest.raises(ValueError, match="pass it, or a spec"):
        dt.model(optimizer=None).build(DATA)
    with pytest.raises(ValueError, match="no use for it"):
        dt.model().build(DATA, 10)
    with pytest.raises(RuntimeError, match="built already"):
        dt.built(DATA).build(DATA)


def test_later_data_must_fit_the_model():
    model = dt.built(DATA)
    dt.fit(model, dt.data(size=1), 1)
    with pytest.raises(ValueError, match="action_size=3, but the model was built for 2"):
        dt.fit(model, dt.data(size=3), 1)
    with pytest.raises(ValueError, match="observation_shapes"):
        dt.fit(model, CONTINUOUS, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"masks": np.zeros((2, 4))}, "at least one real step"),
        ({"masks": np.ones((2, 5))}, r"at most context_size \(4\)"),
        ({"observations": np.ones((2, 4, 3))}, r"got shape \(2, 4, 3\), expected \(2, 4, 4\)"),
        ({"returns_to_go": np.full((2, 4), np.nan)}, "returns_to_go: holds nan"),
        ({"timesteps": np.full((2, 4), 13)}, "timesteps: got 13, expected .* 1 to 12"),
        ({"actions": np.full((2, 4), 2)}, "actions: got 2, expected .* 0 to 1"),
    ],
)
def test_a_bad_batch_is_refused(change, message):
    model = dt.built(DATA)
    with pytest.raises(ValueError, match=message):
        model.update(DATA.windows([3, 9], 4)._replace(**change))
    assert model.step == 0
