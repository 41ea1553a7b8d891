"""Finding an optimizer in the files that people keep, and asking for what they do not say."""

import json
import sys
import zipfile

import keras
import numpy as np
import pytest
import torch

import optiframe
from optiframe import OptiframeWarning, Spec, SpecError, from_native
from optiframe.cli import main

pytestmark = pytest.mark.filterwarnings("error::optiframe.errors.OptiframeWarning")


@pytest.fixture
def saved(tmp_path):
    def save(text, name="config.yaml"):
        (tmp_path / name).write_text(text if isinstance(text, str) else json.dumps(text))
        return tmp_path / name

    return save


def of_torch(name="AdamW", **keywords):
    return Spec({"dialect": "torch", "name": name, **keywords})


def rates(spec, updates, **units):
    """Those applied, with `units` passing after each update."""
    optimizer, seen = optiframe.Optimizer(spec, {"bias": np.ones(1)}), []
    for _ in range(updates):
        optimizer.step({"bias": np.ones(1)})
        optimizer.advance(**units)
        seen.append(optimizer.metrics["lr"])
    return seen


@pytest.mark.parametrize(
    "config",
    [
        {"type": "AdamW", "lr": 1e-4, "weight_decay": 0.05},
        {"optim_wrapper": {"optimizer": {"type": "AdamW", "lr": 1e-4}}},
        {"optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "betas": [0.9, 0.95]}}},
        {"optimizer": "adam", "learning_rate": 1e-3, "batch_size": 32},
        {"name": "adam", "lr": 1e-3},
    ],
    ids=["mmengine", "nested", "deepspeed", "home-made", "a spec"],
)
def test_keys_that_several_libraries_have_are_not_guessed_at(config):
    with pytest.raises(SpecError, match="dialect") as error:
        from_native(config)
    assert "Tensorforce," not in str(error.value)


def test_the_candidates_are_listed_and_one_can_be_chosen():
    config = {"type": "AdamW", "lr": 1e-4, "weight_decay": 0.05}
    with pytest.raises(SpecError, match=r"candidates: torch\b"):
        from_native(config)
    assert from_native(config, dialect="torch") == of_torch(lr=1e-4, weight_decay=0.05)
    with pytest.raises(SpecError) as error:
        Spec(config)
    assert "tensorforce" not in str(error.value).lower()


HYDRA = """
seed: 1
model:
  optimizer:
    _target_: torch.optim.AdamW
    _partial_: true
    lr: ${lr}
    betas: (0.9, 0.95)
  scheduler: {_target_: torch.optim.lr_scheduler.CosineAnnealingLR, T_max: "${trainer.max_steps}"}
trainer: {max_steps: 10, gradient_clip_val: 0.5, accumulate_grad_batches: 2}
lr: 1e-4
"""


def test_hydra_with_references_a_scheduler_and_clipping(saved):
    cosine = {"name": "CosineAnnealingLR", "T_max": 10}
    expected = of_torch(
        lr=1e-4, betas=(0.9, 0.95), lr_scheduler=cosine, clip_norm=0.5, accumulate=2
    )
    with pytest.raises(SpecError, match="pass interval="):
        from_native(saved(HYDRA))
    with pytest.warns(OptiframeWarning, match="a trainer that accumulates by itself"):
        assert from_native(saved(HYDRA), interval="step") == expected


def test_lightning_cli_steps_its_scheduler_once_an_epoch(saved):
    file = saved("""
trainer: {gradient_clip_val: 0.1, gradient_clip_algorithm: value}
optimizer: {class_path: torch.optim.SGD, init_args: {lr: 0.5, momentum: 0.9}}
lr_scheduler: {class_path: torch.optim.lr_scheduler.StepLR, init_args: {step_size: 1, gamma: 0.5}}
""")
    with pytest.warns(OptiframeWarning, match=r"advance\(epochs=1\)"):
        spec = from_native(file)
    assert (spec.clip_value, spec.clip_norm, spec.rule.momentum) == (0.1, None, 0.9)
    assert rates(spec, 3, epochs=1) == [0.5, 0.25, 0.125]
    assert rates(from_native(file, interval="step"), 3) == [0.5, 0.25, 0.125]


def test_torchtune_is_asked_for_its_length(saved):
    file = saved("""
optimizer: {_component_: torch.optim.AdamW, fused: true, lr: 1.0}
lr_scheduler:
  _component_: torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup
  num_warmup_steps: 2
clip_grad_norm: 1.0
""")
    with pytest.raises(SpecError, match=r"num_training_steps: .* pass steps="):
        from_native(file)
    spec = from_native(file, steps=5)
    assert spec.clip_norm.value == 1
    assert rates(spec, 5) == pytest.approx([0, 0.5, 1, 0.75, 0.25])


def test_what_is_left_out_is_named(saved):
    file = saved("""
optimizer: {_target_: torch.optim.Adam, lr: 0.1}
scheduler: {_target_: torch.optim.lr_scheduler.ReduceLROnPlateau, patience: 3}
ema_decay: 0.999
""")
    with pytest.raises(SpecError, match=r"ReduceLROnPlateau.*ema_decay.*partial=True"):
        from_native(file)
    with pytest.warns(OptiframeWarning, match="left out.*ReduceLROnPlateau.*ema_decay"):
        assert from_native(file, partial=True) == of_torch("Adam", lr=0.1)


SGD = {"_target_": "torch.optim.SGD", "lr": 0.1}
TRAINER = {"learning_rate": 0.1, "lr_scheduler_type": "cosine", "max_steps": 9}


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (TRAINER | {"use_muon": True}, "use_muon"),
        (TRAINER | {"optimizer_config": SGD}, "optimizer_config"),
        (TRAINER | {"beta1": 0.8}, "beta1"),
        ({"training": TRAINER, "optimizer": "paged_adamw_8bit"}, "updates: optimizer"),
        ({"optimizer": {"_target_": "sam.SAM", "base_optimizer": SGD}}, r"sam\.SAM"),
        ({"optimizer": SGD, "max_grad_norm": 1, "clip_grad": False}, "clip_grad may switch it off"),
        ({"optimizer": SGD, "max_grad_norm": 1, "norm_type": "inf"}, "norm_type"),
        ({"optimizer": SGD, "dp": {"max_grad_norm": 1, "noise_multiplier": 1}}, "noise_multiplier"),
        ({"optimizer": SGD, "defaults": ["base", "_self_"]}, "defaults"),
        (
            {"optimizer": SGD, "gradient_clip_val": 1, "fit": {"gradient_clip_algorithm": "value"}},
            "gradient_clip_algorithm",
        ),
    ],
)
def test_a_setting_that_may_overrule_what_was_read_is_named(config, named):
    with pytest.raises(SpecError, match=named):
        from_native(config)
    with pytest.warns(OptiframeWarning, match=named):
        from_native(config, partial=True)


def test_keys_that_are_added_to_a_d3rlpy_config_count():
    factory = {"type": "adam", "params": {"eps": 0.5}}
    with pytest.warns(OptiframeWarning, match="has no rate"):
        assert from_native(factory).rule.eps == 0.5
    whole = {"config": {"type": "dqn", "params": {"optim_factory": factory, "learning_rate": 1}}}
    spec = from_native(whole | {"clip_grad_norm": 2}, lr=0.25)
    assert (spec.clip_norm.value, spec.lr) == (2, 0.25)
    with pytest.raises(SpecError, match="clip_nrom"):
        from_native(whole | {"clip_nrom": 2})


def test_several_optimizers_are_listed_and_one_is_chosen(saved, capsys):
    file = saved("""
actor: {optimizer: {_target_: torch.optim.Adam, lr: 0.1}, max_grad_norm: 0.5}
critic: {optimizer: {_target_: torch.optim.RMSprop, lr: "???"}}
""")
    with pytest.raises(SpecError, match=r"actor\.optimizer, critic\.optimizer.*select"):
        from_native(file)
    assert from_native(file, select="actor") == of_torch("Adam", lr=0.1, clip_norm=0.5)
    with pytest.raises(SpecError, match="Pass lr="):
        from_native(file, select="critic")
    assert main(["convert", str(file), "--select", "critic", "--lr", "0.2"]) == 0
    assert Spec(json.loads(capsys.readouterr().out)) == of_torch("RMSprop", lr=0.2)


@pytest.mark.parametrize("answer", [{"lr": 0.1}, {"steps": 5}, {"interval": "epoch"}])
def test_an_answer_to_no_question_is_refused(answer):
    with pytest.raises(SpecError, match=f"^{next(iter(answer))}: "):
        from_native({"_target_": "torch.optim.Adam", "lr": 0.5}, **answer)


def test_nothing_that_a_file_names_is_imported(saved, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    code = saved("", "my_optimizers.py")
    with pytest.raises(SpecError, match=r"my_optimizers\.Adam"):
        from_native(saved("optimizer: {_target_: my_optimizers.Adam, lr: 0.1}"))
    assert "my_optimizers" not in sys.modules
    with pytest.raises(SpecError, match=r"never run.*formats that are read"):
        from_native(code)


def test_a_file_without_an_optimizer_is_told_which_formats_are_read(saved):
    with pytest.raises(SpecError, match=r"no optimizer was found.*LightningCLI"):
        from_native(saved("CartPole-v1: {n_timesteps: 1e5, policy: MlpPolicy}"))


@pytest.mark.parametrize("name", ["model.keras", "model.h5", "config.json"])
def test_a_saved_keras_model(name, tmp_path):
    rate = keras.optimizers.schedules.ExponentialDecay(0.5, 10, 0.5)
    stock = keras.optimizers.AdamW(rate, weight_decay=0.25, global_clipnorm=2.0)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(stock, "mse")
    model.save(tmp_path / name.replace("config.json", "model.keras"))
    if name == "config.json":
        with zipfile.ZipFile(tmp_path / "model.keras") as archive:
            archive.extract(name, tmp_path)
    assert from_native(tmp_path / name) == from_native(stock)


def test_a_saved_keras_model_with_our_optimizer_or_none(tmp_path):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.save(tmp_path / "model.keras")
    with pytest.raises(SpecError, match="saved without an optimizer"):
        from_native(tmp_path / "model.keras")
    model.compile(optiframe.to_keras("ranger"), "mse")
    model.save(tmp_path / "model.keras")
    assert from_native(tmp_path / "model.keras") == Spec("ranger")


def test_d3rlpy_1_names_a_torch_class():
    factory = {"optim_cls": "Adam", "eps": 3e-4}
    assert from_native(factory, lr=0.1) == of_torch("Adam", eps=3e-4, lr=0.1)
    whole = {"algorithm": "DQN", "learning_rate": 0.1, "optim_factory": factory, "gamma": 0.99}
    assert from_native(whole) == from_native(factory, lr=0.1)


def test_tensorforce_0_6_has_other_defaults_and_decays_one_count_longer():
    old, new = (Spec({"dialect": x, "type": "adam"}) for x in ("tensorforce", "tensorforce0.6"))
    assert (old.lr, old.clip_norm.value, new.lr, new.clip_norm) == (3e-4, 1, 1e-3, None)
    rate = {"type": "exponential", "unit": "updates", "num_steps": 10}
    rate |= {"initial_value": 1e-3, "decay_rate": 0.5}
    for dialect in ("tensorforce", "tensorforce0.6"):
        spec = Spec({"dialect": dialect, "type": "adam", "learning_rate": rate})
        assert rates(spec, 101)[100] == pytest.approx(1e-3 * 0.5 ** (100 / 11))


def test_a_tensorforce_agent():
    agent = {"agent": "dqn", "memory": 100, "batch_size": 8, "learning_rate": 0.1}
    spec = from_native(agent | {"state_preprocessing": "linear_normalization"})
    assert spec == Spec({"dialect": "tensorforce0.6", "type": "adam", "learning_rate": 0.1})
    with pytest.warns(OptiframeWarning, match="does not say which version"):
        assert from_native(agent | {"discount": 0.9}).clip_norm.value == 1


def test_a_model_card_with_adam_weight_decay_and_warm_up(saved):
    decay = {"initial_learning_rate": 1.0, "decay_steps": 4, "end_learning_rate": 0.0}
    decay = {"class_name": "PolynomialDecay", "config": decay, "__passive_serialization__": True}
    rate = {"initial_learning_rate": 1.0, "decay_schedule_fn": decay, "warmup_steps": 2}
    config = {"name": "AdamWeightDecay", "learning_rate": {"class_name": "WarmUp", "config": rate}}
    config |= {"decay": 0.0, "epsilon": 1e-8, "amsgrad": False, "weight_decay_rate": 0.01}
    with pytest.warns(OptiframeWarning, match="spares LayerNorm, layer_norm, bias"):
        spec = from_native(saved(f"# A model\n- optimizer: {config}\n", "README.md"))
    assert rates(spec, 5) == pytest.approx([0, 0.5, 1, 0.75, 0.5])
    assert (spec.weight_decay.mode, spec.rule.eps_mode) == ("decoupled", "raw")


def test_the_trainers_arguments_are_asked_for_a_length():
    arguments = {"learning_rate": 1.0, "lr_scheduler_type": "cosine", "warmup_ratio": 0.4}
    with pytest.raises(SpecError, match=r"max_steps: .*pass steps="):
        from_native(arguments | {"num_train_epochs": 3})
    spec = from_native(arguments, steps=5)
    assert spec == from_native(arguments | {"max_steps": 5})
    assert rates(spec, 5) == pytest.approx([0, 0.5, 1, 0.75, 0.25])
    assert spec.clip_norm.value == 1
    with pytest.raises(SpecError, match="optim: got 'adamw_torch_4bit'"):
        from_native(arguments | {"optim": "adamw_torch_4bit"}, steps=5)


def test_yaml_as_people_write_it(saved):
    assert Spec(saved("name: adam\nbetas: (0.9, 0.95)")).rule.betas == (0.9, 0.95)
    merged = "name: adamw\nclip_norm: &r {<<: {value: 0.1}, value: 0.2}\nweight_decay: {<<: *r}"
    assert Spec(saved(merged)).weight_decay.value == 0.2


@pytest.mark.parametrize(
    ("more", "bound"),
    [
        ({"lr": {"schedule": "cosine", "peak": 1, "steps": 2**63}}, r"lr\.steps: .*(2\*\*|922)"),
        ({"lr": 10**5000}, r"lr: .*e\+?308"),
        ({"groups": [{"match": "re:a{99999999999}", "frozen": True}]}, "4294967295"),
    ],
    ids=["steps", "lr", "pattern"],
)
def test_a_number_out_of_range_is_told_the_bound(more, bound):
    with pytest.raises(SpecError, match=bound):
        Spec({"name": "adam", **more})


def test_a_live_optimizer_takes_no_answers():
    with pytest.raises(SpecError, match="select: only a config takes it"):
        from_native(torch.optim.SGD([torch.ones(1)]), select="actor")
