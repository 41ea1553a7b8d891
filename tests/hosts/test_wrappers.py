"""What wraps or edits a torch optimizer, and switching to ours in the middle of a project."""

import copy

import accelerate
import d3rlpy
import lightning
import numpy as np
import pytest
import pytorch_optimizer
import stable_baselines3
import torch
import transformers
from torch import nn

import optiframe
import optiframe_torch
from optiframe_torch.hosts.d3rlpy import SpecFactory
from support.hosts import FULL_CHAIN, flat, sb3
from support.hosts import d3rlpy as d3rlpy_jobs
from support.hosts.lightning import QUIET, loader
from support.hosts.transformers import DATA, arguments, gpt2


def linear():
    torch.manual_seed(0)
    return nn.Linear(3, 2)


def train(model, optimizer, steps, backward=torch.Tensor.backward):
    for _ in range(steps):
        optimizer.zero_grad()
        backward(model(torch.ones(3)).square().sum())
        optimizer.step()
    return flat(model.parameters())


def test_accelerate_keeps_ours_as_its_optimizer(tmp_path):
    accelerator, model, plain = accelerate.Accelerator(cpu=True), linear(), linear()
    model, wrapped = accelerator.prepare(model, optiframe.to_torch(FULL_CHAIN, model))
    reference = optiframe.to_torch(FULL_CHAIN, plain)
    np.testing.assert_array_equal(
        train(model, wrapped, 5, accelerator.backward), train(plain, reference, 5)
    )
    assert wrapped.optimizer.metrics == reference.metrics
    with wrapped.optimizer.averaged():
        np.testing.assert_array_equal(flat(model.parameters()), flat(reference.average.values()))
    optiframe.checkpoint.save(tmp_path / "file", wrapped, model, params=True)
    accelerator.save_state(tmp_path / "state")
    expected = train(plain, reference, 3)
    for load in (
        lambda: optiframe.checkpoint.load(tmp_path / "file", wrapped, model),
        lambda: accelerator.load_state(tmp_path / "state"),
    ):
        load()
        np.testing.assert_array_equal(train(model, wrapped, 3, accelerator.backward), expected)


def test_a_lookahead_wrapper_around_ours_is_as_around_stock():
    def run(build):
        model = linear()
        first = pytorch_optimizer.Lookahead(build(model), k=2)
        train(model, first, 3)
        second = pytorch_optimizer.Lookahead(build(model), k=2)
        second.load_state_dict(copy.deepcopy(first.state_dict()))
        return train(model, second, 4)

    ours = run(lambda model: optiframe.to_torch({"name": "adam", "lr": 0.1}, model))
    np.testing.assert_allclose(
        ours, run(lambda x: torch.optim.Adam(x.parameters(), 0.1)), atol=1e-6
    )


def test_lightnings_fine_tuning_callback_adds_the_backbone():
    class Tuned(lightning.LightningModule):
        def __init__(self, build):
            super().__init__()
            torch.manual_seed(0)
            self.backbone, self.head, self.build = nn.Linear(5, 4), nn.Linear(4, 1), build

        def training_step(self, batch):
            return self.head(self.backbone(batch)).square().mean()

        def configure_optimizers(self):
            return self.build([p for p in self.parameters() if p.requires_grad])

    def run(build):
        model, callback = Tuned(build), lightning.pytorch.callbacks.BackboneFinetuning(1)
        options = {"accelerator": "cpu", "enable_checkpointing": False, **QUIET}
        lightning.Trainer(max_epochs=3, callbacks=callback, **options).fit(model, loader())
        return flat(model.parameters())

    ours = run(lambda params: optiframe.to_torch({"name": "adam", "lr": 0.01}, params))
    np.testing.assert_allclose(ours, run(lambda params: torch.optim.Adam(params, 0.01)), atol=1e-6)


class Weight(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(()))

    def forward(self, input_ids, labels):
        return {"loss": self.w * 1}


def test_the_trainer_evaluates_a_schedule_free_rule_at_its_average_and_resumes():
    def run(steps, resume=None):
        model, spec = Weight(), {"name": "schedule_free_sgd", "lr": 1, "momentum": 0.5}
        options = {"max_grad_norm": 0, "lr_scheduler_type": "constant", "eval_strategy": "steps"}
        args = arguments("out", eval_steps=1, **options)
        args.max_steps, args.save_steps = steps, 3
        optimizers = (optiframe.to_torch(spec, model), None)
        trainer = transformers.Trainer(model, args, None, DATA, DATA[:4], optimizers=optimizers)
        trainer.train(resume)
        return [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]

    assert run(3) == [-1, -1.5, -2]
    assert run(5, "out/checkpoint-3") == pytest.approx([-1, -1.5, -2, -2.5, -3])


def test_with_a_spec_scheduler_the_trainer_logs_the_rate_that_was_applied():
    def logged(resume=None):
        model, rate = gpt2(), {"schedule": "linear", "peak": 0.8, "steps": 8}
        optimizer = optiframe.to_torch({"name": "sgd", "lr": rate}, model)
        optimizers = (optimizer, optiframe_torch.SpecScheduler(optimizer))
        args = arguments("out", logging_steps=1)
        trainer = transformers.Trainer(model, args, train_dataset=DATA, optimizers=optimizers)
        trainer.train(resume)
        assert optimizer.metrics["lr"] == pytest.approx(0.1)
        return [x["learning_rate"] for x in trainer.state.log_history if "learning_rate" in x]

    assert logged() == logged("out/checkpoint-4") == pytest.approx(np.arange(8, 0, -1) / 10)


def test_an_old_sb3_model_goes_on_with_ours():
    job = sb3.Ppo()
    job.build(None).learn(job.half).save("old")
    ours = {"optimizer_class": optiframe_torch.Optimizer, "optimizer_kwargs": {"spec": job.STOCK}}
    changed = {"policy_kwargs": {"net_arch": [8], **ours}}
    stock, switched = (
        job.finish(stable_baselines3.PPO.load("old", device="cpu", custom_objects=objects))
        for objects in (None, changed)
    )
    np.testing.assert_allclose(switched.weights(), stock.weights(), atol=1e-5)
    assert switched.metrics()[0]["step"] == job.UPDATES


def test_an_old_d3rlpy_model_goes_on_with_ours():
    job = d3rlpy_jobs.Dqn()
    job.fit(old := job.config(d3rlpy.optimizers.AdamFactory()).create(), 0)
    old.save_model("old.pt")
    new = job.config(SpecFactory(job.STOCK)).create()
    new.build_with_dataset(d3rlpy_jobs.dataset(True))
    new.load_model("old.pt")
    switched = job.fit(new, 1)
    np.testing.assert_allclose(switched.weights(), job.fit(old, 1).weights(), atol=1e-5)
    assert switched.metrics()[0]["step"] == job.UPDATES


@pytest.mark.parametrize(
    "options",
    [
        {"lr_scheduler_type": "cosine", "warmup_steps": 0.25, "weight_decay": 0.1},
        {"warmup_steps": 3, "max_grad_norm": 0.1, "adam_beta2": 0.9},
        {"optim": "sgd", "lr_scheduler_type": "polynomial", "lr_scheduler_kwargs": {"power": 2}},
    ],
    ids=["cosine", "linear", "sgd"],
)
def test_the_trainers_arguments_give_the_trainers_run(options):
    stock, model = gpt2(), gpt2()
    args = arguments("out", learning_rate=0.01, adam_epsilon=1e-5, **options)
    transformers.Trainer(stock, args, train_dataset=DATA).train()
    optimizer = optiframe.to_torch(optiframe.from_native(args, model=model), model)
    optimizers = (optimizer, optiframe_torch.SpecScheduler(optimizer))
    args = arguments("out", max_grad_norm=0)
    transformers.Trainer(model, args, train_dataset=DATA, optimizers=optimizers).train()
    np.testing.assert_allclose(flat(model.parameters()), flat(stock.parameters()), atol=1e-6)


def test_unwrap_finds_ours_in_each_hosts_wrapper():
    from d3rlpy.optimizers import OptimizerWrapper
    from lightning.pytorch.core.optimizer import LightningOptimizer
    from tianshou.algorithm import Algorithm

    model = linear()
    ours = optiframe.to_torch("adam", model)
    prepared = accelerate.Accelerator(cpu=True).prepare(ours)
    wrappers = [LightningOptimizer(prepared), pytorch_optimizer.Lookahead(ours)]
    wrappers += [OptimizerWrapper([], ours, False), Algorithm.Optimizer(ours, model)]
    assert all(optiframe.unwrap(x) is ours for x in (ours, prepared, *wrappers))
