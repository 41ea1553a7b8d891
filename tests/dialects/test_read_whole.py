"""A config is read whole or refused: what counts as a setting, and what is asked for."""

import warnings

import numpy as np
import pytest
import yaml

import optiframe
from optiframe import OptiframeWarning, Spec, SpecError, from_native

pytestmark = pytest.mark.filterwarnings("error::optiframe.errors.OptiframeWarning")

ADAMW = {"_target_": "torch.optim.AdamW", "lr": 0.5}
SGD = {"_target_": "torch.optim.SGD", "lr": 1.0}
TRAINER = {"learning_rate": 0.5, "lr_scheduler_type": "cosine", "max_steps": 9, "weight_decay": 0.1}
FACTORY = {"type": "adam", "params": {}}
FORMATS = {
    "hydra": {"optimizer": ADAMW},
    "lightning": {"optimizer": {"class_path": "AdamW", "init_args": {"lr": 0.5}}},
    "trainer": TRAINER,
    "nested trainer": {"training": TRAINER},
    "d3rlpy": {"algorithm": "DQN", "learning_rate": 0.5, "optim_factory": {"optim_cls": "AdamW"}},
    "tensorforce": {"agent": "dqn", "learning_rate": 0.5, "state_preprocessing": None},
    "keras": {"optimizer": {"module": "keras.optimizers", "class_name": "Adam", "config": {}}},
}


def scheduler(name, **keywords):
    return {"_target_": f"torch.optim.lr_scheduler.{name}", **keywords}


HALVING = scheduler("StepLR", step_size=1, gamma=0.5)


def rates(spec, updates, **units):
    optimizer, seen = optiframe.Optimizer(spec, {"bias": np.ones(1)}), []
    for _ in range(updates):
        optimizer.step({"bias": np.ones(1)})
        optimizer.advance(**units)
        seen.append(optimizer.metrics["lr"])
    return seen


def assert_left_out(config, path, **answers):
    """It returns the spec that `partial` gives."""
    with pytest.raises(SpecError, match="partial=True") as error:
        from_native(config, **answers)
    assert path in str(error.value).partition("updates: ")[2]
    with pytest.warns(OptiframeWarning, match="left out") as said:
        spec = from_native(config, partial=True, **answers)
    assert path in str(said[-1].message).partition("updates: ")[2]
    return spec


SETTINGS = {
    "use_muon: true": "use_muon",
    "use_adan: true": "use_adan",
    "use_cautious: true": "use_cautious",
    "beta1: 0": "beta1",
    "loss: {weight_decay: 0.2}": "loss.weight_decay",
    "callbacks: [{class_name: ReduceLROnPlateau, config: {}}]": "callbacks.0",
    "custom_hooks: [{type: EMAHook}]": "custom_hooks.0",
    "clip_grad_norm: {max_norm: 0.4}": "clip_grad_norm",
    "loop: {grad_clip: 1}": "loop.grad_clip",
    "gradientClipping: 5": "gradientClipping",
    "clip: 0.25": "clip",
    "ema: {enabled: true, decay: 0.99}": "ema",
    "model: {backbone_lr: 0}": "model.backbone_lr",
    "model: {layer_decay: 0.75}": "model.layer_decay",
    "model: {freeze_encoder: true}": "model.freeze_encoder",
    "gradient: {clip: 1}": "gradient.clip",
    "cosine_decay: true": "cosine_decay",
    "anneal_lr: true": "anneal_lr",
    "warmup_epochs: 5": "warmup_epochs",
    "l2_regularization: 0.01": "l2_regularization",
    "gradient_noise_std: 0.01": "gradient_noise_std",
    "data: {accum_iter: 4}": "data.accum_iter",
    "train: {beta2: 0.95}": "train.beta2",
    "callbacks: [{_target_: lightning.StochasticWeightAveraging}]": "callbacks.0",
    "callbacks: [progress, ema]": "callbacks.1",
    "defaults: [{scheduler: cosine}]": "defaults",
    "_base_: common.yaml": "_base_",
    "{use_ema: '${on_}', on_: true}": "use_ema",
}
OTHER_KEYS = yaml.safe_load("""
seed: 1
tags: [ema, scheduler, max_epochs]
notes: no warmup, and lr is tuned
defaults: [_self_, {data: optimized}, {scheduler: null}, {override hydra/launcher: basic}]
use_muon: false
use_ema: false
ema_decay: 0.999
use_galore: "False"
swa: {enabled: false, start: 5}
warmup_epochs: 0
min_lr: 0
lr_scale: 1.0
use_adan: false
loss: {clip_value: 0.2, weight_schedule: linear}
num_optim_steps: 100
strategy: {zero_allow_untested_optimizer: true}
gradient_clip_algorithm: norm
accumulate_grad_batches: 1
layer_wise_decay: null
use_lookahead: ${off_}
off_: false
gradient_checkpointing: true
optimizer_in_bwd: true
save_optimizer_state: true
log_grad_norm: true
eval_accumulation_steps: 4
gamma: 0.99
alpha: 0.2
epsilon: 0.2
epsilon_decay: 0.995
epsilon_schedule: linear
clip_range: 0.2
clip_value_loss: true
clip_rewards: true
target_update_freq: 500
kl_warmup_steps: 100
precision_name: bf16
model: {norm_type: layer, momentum: 0.1, layer_norm_eps: 1e-5, clip: {width: 64}, schema: a}
noise_scheduler: {_target_: diffusers.DDPMScheduler, beta_schedule: linear}
callbacks: [{_target_: lightning.LearningRateMonitor, logging_interval: step}]
profiler: {warmup_steps: 3}
dataset: {lr_dir: small, warmup: 2}
""")


@pytest.mark.parametrize("base", FORMATS.values(), ids=FORMATS)
def test_a_setting_that_is_not_read_is_an_error_in_every_format(base):
    plain = from_native(base)
    for text, path in SETTINGS.items():
        if not (path == "clip_grad_norm" and "optim_factory" in base):  # d3rlpy reads that key.
            assert assert_left_out(base | yaml.safe_load(text), path) == plain, text


@pytest.mark.parametrize("base", FORMATS.values(), ids=FORMATS)
def test_keys_that_are_off_or_about_other_things_are_no_error(base):
    assert from_native(base | OTHER_KEYS) == from_native(base) == from_native(base, partial=True)


@pytest.mark.parametrize(
    ("config", "path"),
    [
        ({"optimizer": ADAMW | {"params": [{"lr": 1}]}}, "optimizer.params"),
        ({"optimizer": ADAMW | {"warmup_steps": 10}}, "optimizer.warmup_steps"),
        ({"optimizer": ADAMW, "model": {"lr": 0.1}}, "model.lr"),
        ({"optimizer": ADAMW, "scheduler": None, "lr_scheduler": "cosine"}, "lr_scheduler"),
        ({"optimizer": ADAMW, "norm_weight_decay": 0}, "norm_weight_decay"),
        ({"optimizer": ADAMW, "a": {"max_grad_norm": 1}, "b": {"max_grad_norm": 2}}, "b.max_grad"),
        ({"optimizer": ADAMW | {"clip_norm": 1}, "max_grad_norm": 2}, "max_grad_norm"),
        ({"optimizer": ADAMW, "accumulate_grad_batches": {0: 8, 4: 2}}, "accumulate_grad_batches"),
        ({"optimizer": ADAMW, "schedulers": [HALVING, HALVING | {"gamma": 0.1}]}, "schedulers.1"),
        (
            {"optimizer": ADAMW, "scheduler": HALVING, "interval": "step", "frequency": 2},
            "frequency",
        ),
        ({"optimizer": ADAMW, "use_weight_decay": False}, "use_weight_decay"),
        (TRAINER | {"grad_clip": 0}, "grad_clip"),
        (TRAINER | {"use_gradient_clipping": False}, "use_gradient_clipping"),
        (TRAINER | {"use_scheduler": False}, "use_scheduler"),
        (TRAINER | {"loop": {"lr_schedule": "constant"}}, "loop.lr_schedule"),
        (TRAINER | {"learning_rte": 1}, "learning_rte (the Trainer's key is 'learning_rate')"),
        (TRAINER | {"lr_scheduler_type": "reduce_lr_on_plateau"}, "lr_scheduler_type"),
        (TRAINER | {"deepspeed": "zero3.json"}, "deepspeed"),
        (TRAINER | {"deepspeed": {"gradient_clipping": 0.3}}, "deepspeed.gradient_clipping"),
        (TRAINER | {"more": {"max_grad_norm": 0}}, "more.max_grad_norm"),
        (FORMATS["tensorforce"] | {"clipping_threshold": 0.1}, "clipping_threshold"),
        (FORMATS["tensorforce"] | {"multi_step": 5}, "multi_step"),
    ],
)
def test_what_a_format_cannot_take_is_named_by_its_path(config, path):
    assert_left_out(config, path)


def test_a_key_that_is_added_to_one_of_several_d3rlpy_factories_is_not_dropped():
    settings = {f"{x}_optim_factory": FACTORY for x in ("actor", "critic")}
    settings |= {"actor_learning_rate": 0.5, "critic_learning_rate": 0.1, "warmup_steps": 100}
    saved = {"observation_shape": [3], "config": {"type": "plas", "params": settings}}
    assert from_native(saved, select="actor").lr == 0.5
    assert assert_left_out(saved | {"clip_norm": 1}, "clip_norm", select="actor").clip_norm is None


def test_a_dialects_dict_is_as_strict_as_a_file():
    with pytest.raises(SpecError, match=r"may change the updates: extra\.use_muon\."):
        Spec({"dialect": "transformers", **TRAINER, "extra": {"use_muon": True}})
    with pytest.raises(SpecError, match="may change the updates: params"):
        Spec({"dialect": "torch", **ADAMW, "params": [{"lr": 1}]})


@pytest.mark.parametrize(
    "more",
    [
        {"lr": 0.5, "model": {"learning_rate": "5e-1", "optimizer": "${optimizer}"}},
        {"optimizer": ADAMW | {"lr": "${optim_args.rate}"}, "optim_args": {"rate": 0.5}},
        {"grad_clip": -1, "clip_grad_norm": 0, "anneal_lr": False},
        {"use_scheduler": False, "scheduler": HALVING},
        {"use_max_grad_norm": False, "max_grad_norm": 10},
        {"scheduler": None, "scheduler_kwargs": {"gamma": 0.5}},
        {"scheduler": {"name": "constant"}},
        {"optimizer_name": "adamw", "slurm": {"scheduler": "backfill"}},
    ],
)
def test_a_repeated_value_or_one_that_is_switched_off_is_no_error(more):
    assert from_native({"optimizer": ADAMW} | more) == from_native(ADAMW)


def test_each_optimizer_gets_the_settings_that_are_named_for_it():
    config = {"optimizer": SGD, "scheduler": HALVING | {"interval": "step"}, "disc_lr": 2.0}
    config |= {"disc_optimizer": SGD | {"lr": "${disc_lr}"}}
    config |= {"disc_scheduler": HALVING | {"gamma": 0.1, "interval": "step"}}
    assert rates(from_native(config, select="disc"), 2) == pytest.approx([2, 0.2])
    with pytest.warns(OptiframeWarning, match="does not say which optimizer"):
        assert rates(from_native(config, select="optimizer"), 2) == [1, 0.5]


def test_a_section_that_holds_another_optimizer_keeps_its_common_settings():
    config = {"actor": {"optimizer": SGD}, "trainer": {"alpha_optimizer": SGD, "ema_decay": 0.9}}
    assert_left_out(config, "trainer.ema_decay", select="actor")


# The Trainer's arguments


def test_the_trainers_keys_are_found_in_a_section():
    section = {"learning_rate": 1.0, "warmup_steps": 2, "max_steps": 4, "max_grad_norm": 0.3}
    config = {"model": {"name": "small"}, "training": section}
    spec = from_native(config, dialect="transformers")
    assert (rates(spec, 4), spec.clip_norm.value) == ([0, 0.5, 1, 0.5], 0.3)
    assert from_native(config | {"num_train_epochs": 1}, dialect="transformers") == spec
    spread = config | {"regularization": {"weight_decay": 0.1}}
    assert assert_left_out(spread, "regularization.weight_decay", dialect="transformers") == spec
    with pytest.raises(SpecError, match="no key of TrainingArguments"):
        from_native({"training": {"rate": 1.0}}, dialect="transformers", steps=4)


def test_one_of_several_stages_of_training_is_chosen():
    config = {"sft": TRAINER, "dpo": TRAINER | {"learning_rate": 0.25}}
    assert from_native(config, select="dpo").lr.peak == 0.25
    config = {
        "sft": {"learning_rate": 1, "max_steps": 2},
        "dpo": {"learning_rate": 3, "max_steps": 4},
    }
    assert from_native(config, select="dpo", dialect="transformers").lr.steps == 4


def test_what_deepspeed_leaves_to_the_trainer_is_no_error():
    left = {"gradient_clipping": "auto", "zero_optimization": {"offload_optimizer": {"pin": True}}}
    assert from_native(TRAINER | {"deepspeed": left, "precision": "bf16"}) == from_native(TRAINER)


@pytest.mark.parametrize("old", ["evaluation_strategy", "save_safetensors", "group_by_length"])
@pytest.mark.parametrize("optim", ["sgd", "rmsprop"])
def test_optim_args_count_only_in_the_versions_that_pass_them_on(optim, old):
    config = TRAINER | {"optim": optim, "optim_args": "momentum=0.9"}
    assert from_native(config).rule.momentum == 0.9
    with pytest.warns(OptiframeWarning, match=f"{old} ignores momentum"):
        assert from_native(config | {old: False}).rule.momentum == 0
    with pytest.warns(OptiframeWarning, match=f"{old} ignores momentum"):
        assert from_native({"training": config, "saving": {old: False}}).rule.momentum == 0


def test_the_version_says_which_of_two_warm_ups_counts():
    config = TRAINER | {"max_steps": 10, "warmup_steps": 2, "warmup_ratio": 0.5}
    assert from_native(config | {"no_cuda": False}).lr.warmup_steps == 2
    assert from_native(config | {"enable_jit_checkpoint": False}).lr.warmup_steps == 5


# Intervals, lengths and rates


@pytest.mark.parametrize(
    "config",
    [
        {"optimizer": SGD, "scheduler": HALVING},
        {"optimizer": SGD, "scheduler": HALVING, "tags": ["max_epochs"]},
        {"optimizer": SGD, "scheduler": HALVING, "trainer": {"_target_": "lightning.Trainer"}},
        {"optimizer": SGD, "scheduler": HALVING | {"step_size": "${epochs}"}, "epochs": 1},
        {"optimizer": SGD, "scheduler": HALVING, "logger": {"interval": "step"}, "interval": 10},
        {"optimizer": SGD | {"lr_scheduler": HALVING}},
        {"optimizer": SGD | {"lr_scheduler": {"name": "StepLR", "step_size": 1, "gamma": 0.5}}},
        yaml.safe_load("""
        model:
          class_path: my.Module
          init_args:
            optimizer: {class_path: torch.optim.SGD, init_args: {lr: 1.0}}
            lr_scheduler: {class_path: StepLR, init_args: {step_size: 1, gamma: 0.5}}
        """),
    ],
)
def test_an_interval_that_the_file_does_not_say_is_asked_for(config):
    for partial in (False, True):
        with pytest.raises(SpecError, match=r"scheduler.*pass interval="):
            from_native(config, partial=partial)
    assert rates(from_native(config, interval="step"), 3) == [1, 0.5, 0.25]
    assert rates(from_native(config, interval="epoch"), 3) == [1, 1, 1]
    assert rates(from_native(config, interval="epoch"), 3, epochs=1) == [1, 0.5, 0.25]


@pytest.mark.parametrize(("said", "unit"), [("step", "updates"), ("Epoch", "epochs")])
def test_an_interval_is_read_from_its_key(said, unit):
    for more in (
        {"scheduler": HALVING | {"interval": said}},
        {"lr_scheduler": {"scheduler": HALVING, "interval": said, "monitor": "a", "frequency": 1}},
        {"scheduler": HALVING, "scheduler_interval": said, "use_scheduler": True},
        {"scheduler": HALVING, "lr_scheduler_config": {"interval": said}},
    ):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*count epochs with advance")
            assert from_native({"optimizer": SGD} | more).lr.unit == unit


@pytest.mark.parametrize(
    "length",
    [
        {"epochs": 2, "steps_per_epoch": -1},
        {"epochs": 2, "steps_per_epoch": None, "total_steps": None},
        {"epochs": "${trainer.epochs}", "steps_per_epoch": "???"},
        {"epochs": 2},
        {"total_steps": -1},
        {"total_steps": 0},
    ],
)
def test_one_cycles_length_may_be_left_to_the_program(length):
    config = {"optimizer": SGD, "scheduler": scheduler("OneCycleLR", max_lr=2.0, **length)}
    with pytest.raises(SpecError, match=r"total_steps: .*pass steps="):
        from_native(config)
    whole = {"name": "OneCycleLR", "max_lr": 2.0, "total_steps": 20}
    expected = Spec({"dialect": "torch", "name": "SGD", "lr_scheduler": whole})
    assert from_native(config, steps=20) == expected


def test_one_answer_does_not_fill_two_lengths():
    parts = [scheduler("LinearLR", total_iters="???"), scheduler("CosineAnnealingLR", T_max="???")]
    config = {"optimizer": SGD, "scheduler": scheduler("SequentialLR", schedulers=parts)}
    with pytest.raises(SpecError, match="two lengths are left open"):
        from_native(config, steps=10, interval="step")


@pytest.mark.parametrize(
    "config",
    [
        {"optimizer": {"_target_": "torch.optim.SGD"}, "model": {"lr": 0.1}},
        {"optimizer": SGD | {"lr": None}},
        TRAINER | {"learning_rate": None, "lr_scheduler_type": "constant"},
        {"optimizer": {"_target_": "optax.sgd"}},
        {"algorithm": "DQN", "optim_factory": {"optim_cls": "SGD"}},
    ],
)
def test_a_rate_that_the_program_gives_is_asked_for(config):
    with pytest.raises(SpecError, match="Pass lr="):
        from_native(config)
    assert from_native(config, lr=0.25).lr == 0.25


@pytest.mark.parametrize("package", ["keras_core", "keras_core.src", "tf_keras.src", "keras.src"])
def test_each_name_of_keras_is_read(package):
    keywords = {"initial_learning_rate": 1.0, "decay_steps": 1, "decay_rate": 0.5}
    module = f"{package}.optimizers"
    rate = {"module": f"{module}.schedules", "class_name": "ExponentialDecay", "config": keywords}
    saved = {"module": module, "class_name": "SGD", "config": {"learning_rate": rate}}
    assert rates(from_native(saved), 3) == [1, 0.5, 0.25]
    rate = {"_target_": f"{module}.schedules.ExponentialDecay", **keywords, "decay_steps": -1}
    named = {"_target_": f"{module}.SGD", "learning_rate": rate}
    assert from_native(named, steps=1) == from_native(saved)
