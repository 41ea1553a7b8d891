"""How a run ends, and how it resumes from its end or from a damaged checkpoint."""

import numpy as np
import pytest

import optiframe
from optiframe import CheckpointError, NonFiniteError, OptiframeWarning
from support import transformer as dt

DATA = dt.data()
SGD = {"name": "sgd", "lr": 0.1}
ENDING = {"accumulate": 4, "moving_average": {"decay": 0.5, "overwrite_on_finalize": True}}


def test_the_last_window_is_applied_and_the_average_taken(framework):
    model, whole_window = (
        dt.built(DATA, name, spec, **dt.NO_DROPOUT)
        for name, spec in [(framework, SGD | ENDING), ("torch", SGD | {"accumulate": 3})]
    )
    start = dt.weights(model)
    for each in (model, whole_window):
        dt.fit(each, DATA, 3)
    ours, after = dt.weights(model), dt.weights(whole_window)
    assert model.optimizer.metrics["step"] == 1
    for name, value in ours.items():
        np.testing.assert_allclose(value, (start[name] + after[name]) / 2, atol=1e-6)


def test_a_finished_run_loads_as_it_ended_and_grows_as_an_unbroken_one(tmp_path):
    spec = ENDING | SGD | {"lr": {"schedule": "linear", "peak": 0.1, "steps": 9, "unit": "epochs"}}
    short, again, grown, whole = (dt.model(optimizer=spec) for _ in range(4))
    run = {"n_steps_per_epoch": 3, "folder": tmp_path, "resume": True}
    dt.fit(short, DATA, 6, **run)
    dt.assert_same_weights(optiframe.DecisionTransformer.load(tmp_path), short)
    dt.fit(again, DATA, 6, **run)
    dt.assert_same_weights(again, short)
    dt.fit(grown, DATA, 9, **run)
    dt.fit(whole, DATA, 9, n_steps_per_epoch=3)
    dt.assert_same_weights(grown, whole)


def test_a_checkpoint_that_is_cut_short_is_passed_by(tmp_path):
    whole, resumed = dt.model(), dt.model()
    run = {"n_steps_per_epoch": 2, "folder": tmp_path, "resume": True}
    dt.fit(whole, DATA, 4, **run)
    last = tmp_path / "checkpoint_4.safetensors"
    last.write_bytes(last.read_bytes()[:-10])
    with pytest.warns(OptiframeWarning, match=r"checkpoint_4.*truncated.*checkpoint_2"):
        history = dt.fit(resumed, DATA, 4, **run)
    dt.assert_same_weights(resumed, whole)
    assert [row["step"] for row in history] == [2, 4]
    for path in tmp_path.glob("checkpoint_*"):
        path.write_bytes(b"")
    with pytest.raises(CheckpointError, match="truncated"):
        dt.fit(dt.model(), DATA, 4, **run)


@pytest.mark.filterwarnings("ignore:skipped an update")
def test_a_run_that_only_skips_raises(framework):
    model = dt.built(DATA, framework, SGD | {"max_skips": 3})
    dt.set_weights(model, {name: x * np.nan for name, x in dt.weights(model).items()})
    with pytest.raises(NonFiniteError, match="max_skips: 3"):
        dt.fit(model, DATA, 20)
    assert model.optimizer.metrics["skipped"] == 3


def test_steps_auto_spans_the_fit_and_survives_an_interruption(tmp_path):
    line = {"schedule": "linear", "peak": 0.1, "steps": "auto"}
    auto = SGD | {"lr": line, "clip_norm": line | {"unit": "epochs"}}
    written = SGD | {"lr": line | {"steps": 6}, "clip_norm": line | {"unit": "epochs", "steps": 3}}
    whole, resumed = dt.model(optimizer=written), dt.model(optimizer=auto)
    run = {"n_steps_per_epoch": 2, "folder": tmp_path, "resume": True}

    def interrupt(model, epoch, step):
        if step == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        dt.fit(dt.model(optimizer=auto), DATA, 6, callback=interrupt, **run)
    dt.fit(resumed, DATA, 6, **run)
    dt.fit(whole, DATA, 6, n_steps_per_epoch=2)
    dt.assert_same_weights(resumed, whole)

    stepped = dt.model(optimizer=SGD | {"lr": line})
    stepped.build(DATA, n_steps=2)
    for _ in range(2):
        stepped.update(DATA.sample(2, stepped.config.context_size, np.random.default_rng(0)))
    assert stepped.optimizer.metrics["lr"] == pytest.approx(0.05)
