"""`attach`, against a loop written by hand."""

import copy
import json

import numpy as np
import pytest
import torch
import transformers

import optiframe
from optiframe import SpecError
from optiframe_torch.hosts.transformers import attach
from support.hosts import AUTO_CHAIN, flat, written_out
from support.hosts.transformers import DATA, arguments, gpt2, with_lora

ROWS = torch.stack([row["input_ids"] for row in DATA])
FREE = {"name": "schedule_free_adamw", "lr": 0.01}


def steady(make=gpt2):
    model = make()
    for layer in model.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0.0
    return model


def trainer_for(spec, model=None, cls=transformers.Trainer, **options):
    options = {"train_sampling_strategy": "sequential", "logging_steps": 1} | options
    data = {"train_dataset": DATA[:16], "eval_dataset": DATA[16:24]}
    return attach(cls(model or steady(), arguments("run", **options), **data), spec)


def by_hand(spec, model, updates=8, calls=1, tokens=0):
    """The model and optimizer at the end, and for each update its metrics and evaluation."""
    optimizer, seen, batches = (
        optiframe.to_torch(spec, model),
        [],
        ROWS[:16].reshape(-1, calls, 4, 6),
    )
    for update in range(updates):
        optimizer.zero_grad()
        for batch in batches[update % len(batches)]:
            model(batch, labels=batch, num_items_in_batch=24 * calls).loss.backward()
        optimizer.step()
        with optimizer.averaged(), torch.no_grad():
            loss = model(ROWS[16:24], labels=ROWS[16:24], num_items_in_batch=48).loss.item()
            seen.append(optimizer.metrics | {"loss": loss, "average": flat(model.parameters())})
        optimizer.advance(epochs=(update + 1) % len(batches) == 0, tokens=tokens)
    return flat(model.parameters()), seen


def logged(trainer, key):
    return [row[key] for row in trainer.state.log_history if key in row]


class Opinionated(transformers.Trainer):
    def create_optimizer(self, model=None):
        raise AssertionError("the spec makes the optimizer")


@pytest.mark.parametrize(
    ("make", "cls", "ours", "theirs"),
    [(gpt2, transformers.Trainer, 1, 1), (with_lora, Opinionated, 2, 2), (gpt2, Opinionated, 2, 1)],
)
def test_the_run_and_its_logs_are_those_of_a_loop_by_hand(make, cls, ours, theirs, tmp_path):
    spec = AUTO_CHAIN | {"eps": 1e-4}
    spec["clip_norm"] = {
        "schedule": "linear",
        "start": 2,
        "end": 0.1,
        "steps": 300,
        "unit": "tokens",
    }
    (path := tmp_path / "spec.json").write_text(json.dumps(spec | {"accumulate": ours}))
    options = {"gradient_accumulation_steps": theirs, "eval_strategy": "steps", "eval_steps": 2}
    trainer = trainer_for(str(path), steady(make), cls, **options)
    trainer.train()
    weights, seen = by_hand(written_out(spec, 8), steady(make), calls=ours, tokens=24 * ours)

    np.testing.assert_allclose(flat(trainer.model.parameters()), weights, atol=1e-6)
    keys = {
        "learning_rate": "lr",
        "learning_rate_group_0": "groups[0].lr",
        "grad_norm": "grad_norm",
    }
    for name, key in (keys | {"skipped": "skipped"}).items():
        assert logged(trainer, name) == pytest.approx([x[key] for x in seen], rel=1e-4)
    assert logged(trainer, "eval_loss") == pytest.approx([x["loss"] for x in seen[1::2]], rel=1e-5)
    assert isinstance(trainer, cls) and not isinstance(trainer.optimizer.optimizer, cls)
    assert (trainer.args.max_grad_norm, trainer.args.gradient_accumulation_steps) == (1, theirs)


@pytest.mark.parametrize("only_model", [False, True])
@pytest.mark.parametrize(
    "spec", [AUTO_CHAIN | {"eps": 1e-4}, FREE | {"eps": 1e-4}], ids=["average", "free"]
)
def test_the_best_model_is_the_average_that_was_evaluated(spec, only_model):
    options = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 4}
    trainer = trainer_for(spec, save_only_model=only_model, metric_for_best_model="step", **options)
    scores = iter([2, 1, 0])
    trainer.compute_metrics = lambda _: {"step": next(scores)}
    trainer.train()
    best = by_hand(written_out(spec, 8) if "groups" in spec else spec, steady(), 4)
    np.testing.assert_allclose(flat(trainer.model.parameters()), best[1][-1]["average"], atol=1e-6)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(best[1][-1]["loss"], rel=1e-5)
    saved = transformers.GPT2LMHeadModel.from_pretrained("run/checkpoint-4")
    expected = best[1][-1]["average"] if only_model else best[0]
    np.testing.assert_allclose(flat(saved.parameters()), expected, atol=1e-6)


def test_after_the_run_the_average_is_used_until_other_weights_are_loaded():
    trainer = trainer_for(FREE | {"eps": 1e-4})
    first = copy.deepcopy(trainer.model.state_dict())
    untrained = trainer.evaluate()["eval_loss"]
    trainer.train()
    weights, (*_, last) = by_hand(FREE | {"eps": 1e-4}, steady())
    assert trainer.predict(DATA[16:24]).metrics["test_loss"] == pytest.approx(
        last["loss"], rel=1e-5
    )
    trainer.save_model("saved")
    saved = transformers.GPT2LMHeadModel.from_pretrained("saved")
    np.testing.assert_allclose(flat(saved.parameters()), last["average"], atol=1e-6)
    np.testing.assert_allclose(flat(trainer.model.parameters()), weights, atol=1e-6)
    trainer.model.load_state_dict(first)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(untrained)


def test_each_train_is_a_run_of_its_own_and_may_end_on_the_average():
    line = {"schedule": "linear", "peak": 0.1, "steps": "auto", "unit": "epochs"}
    average = {"decay": 1, "overwrite_on_finalize": True}
    trainer = trainer_for({"name": "sgd", "lr": line, "moving_average": average})
    for _ in range(2):
        trainer.train()
        assert logged(trainer, "learning_rate") == pytest.approx([0.1] * 4 + [0.05] * 4)
    np.testing.assert_array_equal(flat(trainer.model.parameters()), flat(gpt2().parameters()))


def test_a_skip_is_logged_and_names_its_tensor():
    trainer = trainer_for("adamw", max_steps=1)
    trainer.model.transformer.ln_f.bias.register_hook(lambda grad: grad * np.nan)
    with pytest.warns(optiframe.OptiframeWarning, match="is transformer.ln_f.bias"):
        trainer.train()
    assert logged(trainer, "skipped") == [1]


@pytest.mark.parametrize(
    "options",
    [
        {"learning_rate": 2e-5},
        {"max_grad_norm": 0.5},
        {"weight_decay": 0.2},
        {"adam_beta2": 0.9},
        {"optim": "sgd"},
        {"optim": "adamw_bnb_8bit"},
        {"gradient_accumulation_steps": 4},
        {"warmup_steps": 3},
        {"lr_scheduler_type": "polynomial"},
        {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "epoch"},
    ],
    ids=str,
)
def test_a_setting_that_the_two_have_differently_is_an_error(options):
    model = gpt2()
    with pytest.raises(SpecError, match=r"the Trainer.*but the spec has"):
        trainer_for(AUTO_CHAIN | {"accumulate": 2}, model, **options).train()
    np.testing.assert_array_equal(flat(model.parameters()), flat(gpt2().parameters()))


@pytest.mark.filterwarnings("ignore::optiframe.OptiframeWarning")
def test_a_spec_that_was_read_from_the_arguments_agrees_with_them():
    options = {"learning_rate": 0.01, "max_grad_norm": 0.5, "weight_decay": 0.1, "warmup_steps": 2}
    options |= {
        "lr_scheduler_type": "cosine",
        "gradient_accumulation_steps": 2,
        "adam_epsilon": 1e-4,
    }
    args = arguments("run", **options)
    stock, ours = (transformers.Trainer(gpt2(), args, train_dataset=DATA) for _ in range(2))
    for trainer in (attach(ours, optiframe.from_native(args)), stock):
        transformers.set_seed(0)
        trainer.train()
    np.testing.assert_allclose(*(flat(x.model.parameters()) for x in (ours, stock)), atol=1e-5)
    with pytest.raises(SpecError, match="has an optimizer or a scheduler already"):
        attach(stock, "adamw")


@pytest.mark.filterwarnings("ignore:optim. adamw_bnb_8bit is read")
def test_an_8_bit_optim_agrees_with_a_spec_of_8_bits_and_no_other():
    args = arguments("run", optim="adamw_bnb_8bit", max_steps=1)
    trainer = transformers.Trainer(gpt2(), args, train_dataset=DATA)
    with pytest.raises(SpecError, match=r"the spec has precision\.state: float32"):
        attach(trainer, "adamw")
    attach(trainer, optiframe.from_native(args)).train()
    assert optiframe.unwrap(trainer.optimizer).spec.precision.state == "8bit"


def test_the_average_outlasts_a_cast_but_not_a_resize():
    trainer = trainer_for({"name": "sgd", "lr": 1, "moving_average": {"decay": 1}}, max_steps=2)
    trainer.train()
    trainer.model.to(torch.bfloat16)
    trainer.save_model("cast")
    saved = transformers.GPT2LMHeadModel.from_pretrained("cast")
    np.testing.assert_array_equal(flat(saved.parameters()), flat(gpt2().bfloat16().parameters()))
    trainer.model.resize_token_embeddings(20, mean_resizing=False)
    trainer.save_model("resized")
    saved = transformers.GPT2LMHeadModel.from_pretrained("resized")
    np.testing.assert_array_equal(flat(saved.parameters()), flat(trainer.model.parameters()))
