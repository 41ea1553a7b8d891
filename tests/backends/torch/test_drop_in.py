"""What code that was written for torch's own optimizers relies on."""

import pytest
import pytorch_optimizer
import torch
from torch import nn
from torch.distributed.checkpoint import state_dict as distributed

import optiframe_torch
from optiframe import CheckpointError, OptiframeWarning, checkpoint, to_torch
from support.problem import FULL_CHAIN


def weights(count):
    return [nn.Parameter(torch.zeros(1)) for _ in range(count)]


def step(optimizer, params, times=1):
    for _ in range(times):
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer.step()
    return [x for param in params for x in param.flatten().tolist()]


def test_a_group_may_descend_while_the_others_climb():
    a, b = weights(2)
    groups = [{"params": [a]}, {"params": [b], "maximize": False}]
    assert step(to_torch({"name": "sgd", "lr": 1, "maximize": True}, groups), [a, b]) == [1, -1]


def test_a_weight_that_is_listed_twice_is_stepped_once():
    (w,) = weights(1)
    with pytest.warns(UserWarning, match="duplicate parameters"):
        optimizer = to_torch({"name": "sgd", "lr": 0.5}, [w, w])
    assert step(optimizer, [w]) == [-0.5]


def test_a_stock_state_dict_brings_its_settings_and_says_so():
    params = weights(1)
    step(stock := torch.optim.Adam(params, 0.5, betas=(0.5, 0.75)), params)
    optimizer = to_torch({"name": "adam", "moving_average": True}, params)
    with pytest.warns(OptiframeWarning, match=r"betas is now \[0.5, 0.75\]"):
        optimizer.load_state_dict(stock.state_dict())
    assert step(optimizer, params) == pytest.approx([-1])
    assert optimizer.metrics["step"] == 2


def test_another_rules_state_dict_is_refused_with_a_remedy():
    params = weights(1)
    step(stock := torch.optim.RMSprop(params), params)
    with pytest.raises(CheckpointError, match=r"torch's RMSprop.*not adam.*load only the weights"):
        to_torch("adam", params).load_state_dict(stock.state_dict())


def test_another_librarys_state_dict_is_not_taken_for_torchs():
    params = weights(1)
    step(theirs := pytorch_optimizer.RAdam(params), params, 3)
    with pytest.raises(CheckpointError, match="neither by optiframe nor by torch"):
        to_torch("radam", params).load_state_dict(theirs.state_dict())


def test_what_a_stock_state_dict_cannot_hand_over_is_said():
    def groups(**first):
        return [{"params": params[:1], **first}, {"params": params[1:]}]

    params, cosine = weights(2), {"schedule": "cosine", "peak": 0.5, "steps": 9}
    step(stock := torch.optim.AdamW(groups(lr=0.005), 0.5), params)
    with pytest.warns(OptiframeWarning, match=r"had the lr \[0.005, 0.5\].*keep \[0.5, 0.5\]"):
        to_torch({"name": "adamw", "lr": cosine}, groups()).load_state_dict(stock.state_dict())
    by_epochs = to_torch({"name": "adamw", "lr": cosine | {"unit": "epochs"}}, groups(lr=0.005))
    with pytest.raises(CheckpointError, match=r"advance\(epochs="):
        by_epochs.load_state_dict(stock.state_dict())
    by_epochs.advance(epochs=3)
    by_epochs.load_state_dict(stock.state_dict())
    step(by_epochs, params)
    assert by_epochs.metrics["lr"] == pytest.approx(0.005 * 0.75)
    older = stock.state_dict()
    for group in older["param_groups"]:
        del group["decoupled_weight_decay"]
    with pytest.warns(OptiframeWarning, match="goes on in the spec's mode, decoupled"):
        to_torch("adamw", groups()).load_state_dict(older)


def test_a_portable_file_that_is_saved_after_eval_has_the_training_weights(tmp_path):
    spec, models = {"name": "schedule_free_sgd", "lr": 1}, (nn.Linear(1, 1), nn.Linear(1, 1))
    first, second = (to_torch(spec, model) for model in models)
    training = step(first, list(models[0].parameters()), 3)
    first.eval()
    checkpoint.save(tmp_path / "file", first, models[0], params=True)
    assert first.average["weight"] == models[0].weight != training[0]
    checkpoint.load(tmp_path / "file", second, models[1])
    assert [x.item() for x in models[1].parameters()] == training


@pytest.mark.parametrize("flat", [False, True])
def test_a_distributed_state_dict_comes_back_also_when_flattened(flat):
    options = distributed.StateDictOptions(flatten_optimizer_state_dict=flat)
    models = nn.Linear(2, 2), nn.Linear(2, 2)
    first, second = (to_torch({"name": "adamw", **FULL_CHAIN}, model) for model in models)
    step(first, list(models[0].parameters()), 5)
    params, state = distributed.get_state_dict(models[0], first, options=options)
    distributed.set_state_dict(
        models[1], second, model_state_dict=params, optim_state_dict=state, options=options
    )
    expected = step(first, list(models[0].parameters()), 7)
    assert step(second, list(models[1].parameters()), 7) == expected
    assert second.metrics == first.metrics


def test_a_grad_scaler_unscales_before_the_clip_and_an_overflow_is_no_update():
    (w,), scaler = weights(1), torch.amp.GradScaler("cpu", init_scale=1024)
    optimizer = to_torch({"name": "sgd", "lr": 1, "clip_norm": 4}, [w])
    for factor in (2, torch.inf, 8):
        optimizer.zero_grad()
        scaler.scale((w * factor).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (w.item(), optimizer.metrics["step"], scaler.get_scale()) == (-6, 2, 512)


def test_eval_and_train_switch_a_schedule_free_rule_and_no_other():
    params, spec = weights(1), {"name": "schedule_free_sgd", "lr": 1, "momentum": 0.5}
    optimizer = to_torch(spec, params)
    assert step(optimizer, params, 3) == [-2.5]
    optimizer.eval()
    assert params[0].item() == -2
    with pytest.raises(RuntimeError, match=r"train\(\)"):
        step(optimizer, params)
    optimizer.train()
    assert params[0].item() == -2.5

    plain = to_torch({"name": "sgd", "lr": 1, "moving_average": True}, params)
    step(plain, params, 2)
    plain.eval()
    assert step(plain, params) == [-5.5]


def test_a_spec_scheduler_needs_our_optimizer():
    with pytest.raises(TypeError, match="the result of to_torch"):
        optiframe_torch.SpecScheduler(torch.optim.SGD(weights(1)))
