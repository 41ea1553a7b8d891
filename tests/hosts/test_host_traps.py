"""What hosts do to an optimizer behind its user's back."""

import contextlib
import warnings

import lightning
import numpy as np
import pytest
import stable_baselines3
import torch
import transformers
from mushroom_rl.approximators.parametric import TorchApproximator

import optiframe
import optiframe_torch
from optiframe.errors import OptiframeWarning
from support.hosts import FULL_CHAIN, Outcome, flat, mushroom, sb3
from support.hosts.lightning import QUIET, Model, loader
from support.hosts.transformers import DATA, arguments, gpt2


def class_form(spec, **options):
    hook = (optiframe_torch.Optimizer, {"spec": spec})
    args = arguments("out", **options)
    return transformers.Trainer(gpt2(), args, optimizer_cls_and_kwargs=hook).create_optimizer()


@pytest.mark.parametrize(
    ("spec", "decay"),
    [
        (FULL_CHAIN, 0.0),
        (FULL_CHAIN, 0.05),
        ({"name": "adamw", "weight_decay": 0.01}, 0.0),
    ],
)
def test_the_trainers_groups_do_not_silently_replace_the_specs_decay(spec, decay):
    with pytest.warns(OptiframeWarning, match="every param group sets its own weight_decay"):
        class_form(spec, weight_decay=decay)


@pytest.mark.parametrize(("spec", "decay"), [(FULL_CHAIN, 0.1), ("adam", 0.0), ("adamw", 0.1)])
def test_groups_that_contradict_no_spec_raise_no_warning(spec, decay):
    with warnings.catch_warnings():
        warnings.simplefilter("error", OptiframeWarning)
        optimizer = class_form(spec, weight_decay=decay)
    assert [group["weight_decay"] for group in optimizer.param_groups] == [decay, 0.0]


def test_the_trainers_schedule_on_top_of_the_specs_is_reported():
    model = gpt2()
    optimizers = (optiframe.to_torch(FULL_CHAIN, model), None)
    trainer = transformers.Trainer(
        model, arguments("out"), train_dataset=DATA, optimizers=optimizers
    )
    with pytest.warns(OptiframeWarning, match="scheduled twice"):
        trainer.train()


def test_sb3s_rate_becomes_the_peak_of_the_specs_schedule():
    lr = {"schedule": "exponential", "peak": 5.0, "rate": 0.5}
    model = sb3.Ppo().build({"name": "sgd", "lr": lr}).learn(16)
    assert model.policy.optimizer.metrics["lr"] == pytest.approx(0.01 * 0.5**3)


def test_sb3_loads_a_model_whose_rate_schedule_gives_numpy_numbers():
    policy = {"optimizer_class": optiframe_torch.Optimizer, "optimizer_kwargs": {"spec": "adam"}}
    model = stable_baselines3.PPO(
        "MlpPolicy", "CartPole-v1", np.float64(0.01), policy_kwargs=policy, **sb3.Ppo.options
    ).learn(16)
    model.policy.optimizer.param_groups[0]["lr"] = np.float64(0.02)
    model.save("model")
    optimizer = stable_baselines3.PPO.load("model").policy.optimizer
    assert (optimizer.param_groups[0]["lr"], optimizer.metrics["step"]) == (0.02, 4)


def test_sb3_gives_no_names_so_a_name_pattern_is_refused():
    with pytest.raises(optiframe.SpecError, match="needs parameter names"):
        sb3.Ppo().build({"name": "adam", "groups": [{"match": "value_net", "lr_scale": 2}]})


@pytest.mark.parametrize("resync", [True, False])
def test_the_weights_that_mushroom_sets_are_kept(resync):
    spec = {"name": "sgd", "clip_norm": 1e-3, "lookahead": {"period": 2}}
    model = TorchApproximator(**mushroom.approximator_params(spec))
    x, y = np.ones((4, 2), "float32"), np.zeros((4, 3), "float32")
    model.set_weights(np.zeros(model.weights_size))
    model.fit(x, y)
    model.set_weights(np.full(model.weights_size, 100.0))
    if resync:
        model._optimizer.resync()
    model.fit(x, y)
    assert model.get_weights() == pytest.approx(100, abs=1e-3)


def test_lightning_validates_with_the_average_and_checkpoints_the_training_weights():
    class Validating(Model):
        def on_validation_epoch_start(self):
            self.swap = contextlib.ExitStack()
            self.swap.enter_context(self.trainer.optimizers[0].averaged())

        def validation_step(self, batch, index):
            self.validated = flat(self.parameters())

        def on_validation_epoch_end(self):
            self.swap.close()

    model, plain = Validating(FULL_CHAIN), Model(FULL_CHAIN)
    options = {"max_epochs": 2, "accelerator": "cpu", "precision": "bf16-mixed", **QUIET}
    saver = lightning.pytorch.callbacks.ModelCheckpoint(save_on_train_epoch_end=False)
    lightning.Trainer(callbacks=saver, **options).fit(model, loader(), loader())
    trainer = lightning.Trainer(enable_checkpointing=False, **options)
    trainer.fit(plain, loader())

    expected = Outcome(list(plain.parameters()), trainer.optimizers)
    saved = torch.load(saver.best_model_path, weights_only=True)["state_dict"]
    np.testing.assert_array_equal(model.validated, expected.average())
    np.testing.assert_array_equal(flat(saved.values()), expected.weights())
