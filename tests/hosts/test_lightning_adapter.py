"""Lightning's `SpecCallback`, against a loop written by hand."""

import lightning
import numpy as np
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import (
    LearningRateMonitor,
    ModelCheckpoint,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.loggers import Logger

import optiframe
from optiframe import SpecError
from optiframe_torch.hosts.lightning import SpecCallback
from support.hosts import AUTO_CHAIN, flat, written_out
from support.hosts.lightning import QUIET, ManualModel, Model, Validated, loader

pytestmark = pytest.mark.filterwarnings("ignore:.*(does not have many workers|LeafSpec)")
FREE = {"name": "schedule_free_adamw", "lr": 0.01}


class Recorder(Logger):
    name, version = "recorder", 0

    def __init__(self):
        self.seen = {}

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step):
        for key, value in metrics.items():
            self.seen.setdefault(key, []).append(value)


def fit(model, *callbacks, validates=True, **options):
    options = QUIET | {"max_epochs": 2, "logger": Recorder(), "log_every_n_steps": 1} | options
    trainer = lightning.Trainer(
        accelerator="cpu", callbacks=[*callbacks, SpecCallback()], **options
    )
    trainer.fit(model, loader(), loader() if isinstance(model, Validated) else None)
    return trainer


def by_hand(spec, calls=1, epochs=2):
    """Each update's metrics, and after each epoch the weights, their average and its loss."""
    model, data = Model(None), loader().dataset
    optimizer, updates, ends = optiframe.to_torch(spec, model), [], []
    for _ in range(epochs):
        for window in data.reshape(-1, calls, 4, 5):
            optimizer.zero_grad()
            for batch in window:
                (model.training_step(batch, 0) / calls).backward()
            optimizer.step()
            updates.append(optimizer.metrics)
        optimizer.advance(epochs=1)
        ends.append({"weights": flat(model.parameters())})
        with optimizer.averaged():
            ends[-1] |= {
                "average": flat(model.parameters()),
                "loss": model.training_step(data, 0).item(),
            }
    return updates, ends


@pytest.mark.parametrize(("ours", "theirs"), [(1, 1), (2, 2), (2, 1), (1, 2)])
def test_the_run_and_its_logs_are_those_of_a_loop_by_hand(ours, theirs):
    model, calls = Validated(AUTO_CHAIN | {"accumulate": ours}), max(ours, theirs)
    trainer = fit(
        model, LearningRateMonitor("step"), accumulate_grad_batches=theirs, gradient_clip_val=0.3
    )
    updates, ends = by_hand(written_out(AUTO_CHAIN, 16 // calls), calls)

    np.testing.assert_array_equal(flat(model.parameters()), ends[-1]["weights"])
    seen = trainer.logger.seen
    for name, key in {
        "learning_rate": "lr",
        "grad_norm": "grad_norm",
        "skipped": "skipped",
    }.items():
        assert seen[name] == pytest.approx([x[key] for x in updates])
    assert seen["lr-Optimizer"][::calls] == pytest.approx(seen["learning_rate"])
    assert seen["val_loss"] == pytest.approx([x["loss"] for x in ends])
    assert (trainer.accumulate_grad_batches, trainer.gradient_clip_val) == (theirs, 0.3)


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("spec", [written_out(AUTO_CHAIN, 16), FREE], ids=["average", "free"])
def test_the_best_checkpoint_has_the_average_and_the_last_the_training_weights(spec, weights_only):
    best = ModelCheckpoint("best", monitor="val_loss", mode="max", save_weights_only=weights_only)
    model, last = Validated(spec), ModelCheckpoint("last")
    trainer, (first, second) = fit(model, best, last), by_hand(spec)[1]
    for saver, expected in ((best, first["average"]), (last, second["weights"])):
        loaded = Model.load_from_checkpoint(saver.best_model_path, spec=None)
        np.testing.assert_array_equal(flat(loaded.parameters()), expected)

    for path, end in (
        (None, second),
        (best.best_model_path, first),
        (last.best_model_path, second),
    ):
        (result,) = trainer.test(model, loader(), ckpt_path=path, verbose=False)
        assert result["val_loss"] == pytest.approx(end["loss"])


def test_the_last_checkpoint_is_tested_with_the_averaged_buffers():
    model = Validated({"name": "sgd", "moving_average": {"decay": 0.5, "buffers": True}})
    model.register_buffer("calls", torch.zeros(()))
    model.on_train_batch_start = lambda *_: model.calls.add_(1).item()
    trainer = fit(model, last := ModelCheckpoint("last"), max_epochs=1)
    assert model.calls == 8
    trainer.test(model, loader(), ckpt_path=last.best_model_path, verbose=False)
    assert model.calls == 7 + 2**-8  # The sanity check has started the average at 0.


def test_an_error_in_validation_leaves_the_training_weights():
    class Failing(Validated):
        def validation_step(self, batch, index):
            raise KeyError

    with pytest.raises(KeyError):
        fit(model := Failing(FREE), num_sanity_val_steps=0)
    np.testing.assert_array_equal(flat(model.parameters()), by_hand(FREE)[1][0]["weights"])


LINE = {"schedule": "linear", "peak": 0.1, "steps": "auto"}


def test_the_length_follows_max_steps_and_manual_optimization_has_only_epochs():
    seen = fit(Model({"name": "sgd", "lr": LINE}), max_steps=4).logger.seen
    assert seen["learning_rate"] == pytest.approx([0.1, 0.075, 0.05, 0.025])
    seen = fit(ManualModel({"name": "sgd", "lr": LINE | {"unit": "epochs"}})).logger.seen
    assert seen["learning_rate"] == pytest.approx([0.1] * 8 + [0.05] * 8)
    with pytest.raises(SpecError, match=r"how many updates.*the unit epochs"):
        fit(ManualModel({"name": "sgd", "lr": LINE}))


class Scheduled(Validated):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = {"scheduler": self.scheduler(optimizer), "monitor": "val_loss"}
        return {"optimizer": optimizer, "lr_scheduler": scheduler}


def scheduled(spec, name, *arguments, **options):
    model, kind = Scheduled(spec), getattr(torch.optim.lr_scheduler, name)
    model.scheduler = lambda optimizer: kind(optimizer, *arguments, **options)
    return model


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (Model(AUTO_CHAIN), {"gradient_clip_val": 1}),
        (Model(AUTO_CHAIN), {"gradient_clip_val": 0.3, "gradient_clip_algorithm": "value"}),
        (Model(AUTO_CHAIN | {"accumulate": 2}), {"accumulate_grad_batches": 4}),
        (scheduled("adam", "StepLR", 1), {}),
        (scheduled(AUTO_CHAIN, "ReduceLROnPlateau"), {}),
    ],
)
def test_a_setting_that_the_two_have_differently_is_an_error(model, options):
    with pytest.raises(SpecError, match="but the spec has"):
        fit(model, **options)


def test_a_plateau_may_lower_a_constant_rate():
    model = scheduled({"name": "sgd", "lr": 0.01}, "ReduceLROnPlateau", "max", patience=0)
    assert fit(model, max_epochs=3).logger.seen["learning_rate"][-1] == pytest.approx(0.001)


def test_it_serves_the_packages_other_name():
    class Other(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.spec = Model(None).net, AUTO_CHAIN

        training_step, configure_optimizers = Model.training_step, Model.configure_optimizers

    model = Other()
    pytorch_lightning.Trainer(max_epochs=2, callbacks=[SpecCallback()], **QUIET).fit(
        model, loader()
    )
    expected = by_hand(written_out(AUTO_CHAIN, 16))[1][-1]["weights"]
    np.testing.assert_array_equal(flat(model.parameters()), expected)


def test_a_fit_that_is_lengthened_ends_on_the_schedules_last_update():
    trainer = fit(model := Model({"name": "sgd", "lr": LINE}), max_epochs=1)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, loader())
    assert trainer.logger.seen["learning_rate"][8:] == pytest.approx(np.arange(8, 0, -1) / 160)


def test_lightnings_own_averaging_is_refused():
    for other in (StochasticWeightAveraging(0.1), WeightAveraging()):
        with pytest.raises(SpecError, match="but the spec has"):
            fit(Model(AUTO_CHAIN), other)
