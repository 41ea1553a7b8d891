"""What programs do to the model, and around `step` and `averaged()`."""

import copy
import math
import warnings

import pytest
import torch
from torch import nn

from optiframe import NonFiniteError, OptiframeWarning, SpecError, to_torch

pytestmark = pytest.mark.usefixtures("either_place")

AVERAGED = {"name": "sgd", "lr": 2, "moving_average": {"decay": 0.5}}


def train(model, optimizer, steps=1, zero_grad=None):
    for _ in range(steps):
        (zero_grad or optimizer.zero_grad)()
        model(torch.ones(1)).sum().backward()
        optimizer.step()


def at_two_with_average_three():
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, 4)
    train(model, optimizer := to_torch(AVERAGED, model))
    return model, optimizer


def two_layers():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    return model, to_torch("sgd", model)


def assign(model):
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)


def new_layer(model):
    model[1] = nn.Linear(1, 1)


@pytest.mark.parametrize("replace", [assign, new_layer])
@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_replaced_parameter_objects_are_refused(replace, earlier_steps):
    model, optimizer = two_layers()
    train(model, optimizer, earlier_steps)
    replace(model)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"no longer has the Parameter objects.*1\.weight"):
            train(model, optimizer)
    assert optimizer.metrics["step"] == earlier_steps


def test_replaced_parameters_that_keep_their_last_gradient_are_refused_too():
    model, optimizer = two_layers()
    train(model, optimizer)
    assign(model)
    with pytest.raises(RuntimeError, match="no longer has"):
        train(model, optimizer, 10, model.zero_grad)


def test_adapters_that_came_after_the_optimizer_are_refused():
    model, optimizer = two_layers()
    model.requires_grad_(False).append(nn.Linear(1, 1))
    with pytest.raises(RuntimeError, match="nothing would train"):
        train(model, optimizer)


@pytest.mark.filterwarnings("error")
def test_a_new_layer_that_was_added_to_the_optimizer_trains():
    model, optimizer = two_layers()
    new_layer(model)
    optimizer.add_param_group({"params": model[1].parameters()})
    before = model[1].bias.item()
    train(model, optimizer)
    assert model[1].bias.item() == pytest.approx(before - 1e-3)
    del model[0]
    with pytest.warns(OptiframeWarning, match="no longer has"):
        train(model, optimizer)


def test_autocast_does_not_keep_the_other_weights():
    (model, optimizer), x = at_two_with_average_three(), torch.ones(1)
    with torch.autocast("cpu"):
        seen = [model(x).item()]
        with optimizer.averaged():
            seen.append(model(x).item())
        seen.append(model(x).item())
    assert seen == [2, 3, 2]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_state_dict_from_inside_averaged_stays_the_average(mode):
    model, optimizer = at_two_with_average_three()
    earlier, address = model.state_dict(), model.weight.data_ptr()
    with mode(), optimizer.averaged():
        best = model.state_dict()
        assert earlier["weight"] == 3
    train(model, optimizer)
    assert (best["weight"], earlier["weight"], model.weight.data_ptr()) == (3, 0, address)


def test_parameters_that_share_a_block_do_so_inside_averaged():
    block = torch.full((2,), 4.0)
    params = [nn.Parameter(block[:1]), nn.Parameter(block[1:])]
    optimizer = to_torch(AVERAGED, params)
    for param in params:
        param.grad = torch.ones(1)
    optimizer.step()
    with optimizer.averaged():
        assert params[1].data_ptr() - params[0].data_ptr() == 4 and params[1] == 3
    assert block.tolist() == [2, 2] and params[0].data_ptr() == block.data_ptr()


def test_averaged_leaves_weights_that_other_processes_train_alone():
    model, optimizer = at_two_with_average_three()
    theirs = model.share_memory().weight.detach()
    with optimizer.averaged():
        assert (model.weight, theirs) == (3, 2)
        theirs -= 1
    assert model.weight == 1


def test_a_model_that_is_converted_inside_averaged_stays_converted():
    model, optimizer = at_two_with_average_three()
    with optimizer.averaged():
        model.double()
    assert (model.weight.dtype, model.weight.item()) == (torch.float64, 2)


def test_groups_and_state_cannot_change_inside_averaged():
    model, optimizer = at_two_with_average_three()
    saved = optimizer.state_dict()
    with optimizer.averaged():
        with pytest.raises(RuntimeError, match="add_param_group cannot be used inside"):
            optimizer.add_param_group({"params": nn.Linear(1, 1).parameters()})
        with pytest.raises(RuntimeError, match="load_state_dict cannot be used inside"):
            optimizer.load_state_dict(saved)
    train(model, optimizer)
    assert (model.weight, len(optimizer.param_groups)) == (0, 1)


def test_a_checkpoint_from_inside_averaged_has_the_training_weights():
    model, optimizer = at_two_with_average_three()
    with optimizer.averaged():
        saved = model.state_dict(), optimizer.state_dict()
    optimizer = to_torch(AVERAGED, model := nn.Linear(1, 1, bias=False))
    model.load_state_dict(saved[0]), optimizer.load_state_dict(saved[1])
    with pytest.raises(RuntimeError, match=r"call train\(\)"):
        train(model, optimizer)
    optimizer.train()
    assert (model.weight, optimizer.average["weight"]) == (2, 3)


def test_the_average_can_first_be_read_under_inference_mode():
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, 4)
    optimizer = to_torch(AVERAGED | {"momentum": 0.5}, model)
    with torch.inference_mode():
        average = optimizer.average
    train(model, optimizer)
    assert average["weight"] == 3


@pytest.mark.parametrize("at", [0, 2])
def test_lbfgs_goes_on_after_a_step_under_inference_mode(at):
    def trained(at):
        param = nn.Parameter(torch.arange(5.0))
        optimizer = to_torch({"name": "lbfgs", "max_iter": 2}, [param])

        @torch.inference_mode(False)
        def closure():
            param.grad, loss = None, param.pow(4).sum()
            loss.backward()
            return loss

        for step in range(5):
            with torch.inference_mode(step == at):
                optimizer.step(closure)
        return param

    assert torch.equal(trained(at), trained(None))


def scaled_steps(spec, gradients):
    param, scaler = nn.Parameter(torch.zeros(1)), torch.amp.GradScaler("cpu", init_scale=1024)
    optimizer = to_torch({"name": "sgd", "lr": 1, **spec}, [param])
    for gradient in gradients:
        optimizer.zero_grad()
        scaler.scale((gradient * param).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    return param.item(), optimizer.metrics["skipped"], scaler.get_scale()


def test_an_overflow_under_a_scaler_skips_its_window():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", OptiframeWarning)
        assert scaled_steps({"accumulate": 2}, [1, torch.inf, 3, 3]) == (-3, 1, 512)


def test_a_scaler_that_skips_without_end_is_an_error():
    assert scaled_steps({"max_skips": 3}, [torch.nan, torch.nan, 1] * 2)[0] == -2
    with pytest.raises(NonFiniteError, match="GradScaler has skipped the last 3"):
        scaled_steps({"max_skips": 3}, [1, *[torch.nan] * 3])


@pytest.mark.parametrize("plain_steps", [0, 2])
def test_dampening_waits_for_a_momentum_as_torchs_does(plain_steps):
    def run(build):
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        train(model, optimizer := build(model.parameters()), plain_steps)
        optimizer.param_groups[0]["momentum"] = 0.9
        train(model, optimizer, 3)
        return model.weight.item()

    spec = {"dialect": "torch", "name": "SGD", "lr": 1, "dampening": 0.5}
    ours = run(lambda params: to_torch(spec, params))
    in_group = run(lambda params: to_torch("sgd", [{"params": params, "lr": 1, "dampening": 0.5}]))
    stock = run(lambda params: torch.optim.SGD(params, 1, dampening=0.5))
    assert [ours, in_group] == pytest.approx([stock] * 2)


def test_a_stock_momentum_buffer_is_dampened_in_its_next_update():
    model = nn.Linear(1, 1, bias=False)
    optimizer = to_torch({"name": "sgd", "momentum": 0.5, "dampening": 0.75}, model)
    optimizer.state[model.weight] = {"momentum_buffer": torch.ones(1, 1)}
    train(model, optimizer)
    assert optimizer.state[model.weight]["momentum_buffer"] == 0.75


def test_sam_moves_the_running_statistics_once():
    model = nn.BatchNorm1d(1, momentum=0.1)
    optimizer = to_torch({"name": "sgd", "sam": True}, model)

    def closure():
        loss = (model(torch.tensor([[9.0], [11.0]])) - 1).square().sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    assert (model.running_mean.item(), model.num_batches_tracked) == (pytest.approx(1), 1)


def test_a_stage_as_a_groups_key_is_refused():
    with pytest.raises(SpecError, match="cautious: cannot be set for one param group"):
        to_torch("adam", [{"params": nn.Linear(1, 1).parameters(), "cautious": True}])


@pytest.mark.filterwarnings("error")
def test_weights_that_are_set_after_eval_are_trained_on():
    model = nn.Linear(1, 1, bias=False)
    optimizer = to_torch({"name": "schedule_free_sgd", "lr": 0.01}, model)
    train(model, optimizer, 5)
    optimizer.eval()
    nn.init.constant_(model.weight, 10)
    optimizer.train()
    train(model, optimizer, 3)
    assert model.weight.item() == pytest.approx(10, abs=0.03)


@pytest.mark.parametrize("shape", [(), (4, 8)])
def test_a_layer_may_clamp_its_weights_inside_averaged(shape):
    weight = nn.Parameter(torch.linspace(1, 2, 32)[: math.prod(shape)].view(shape))
    weight.grad, before = torch.zeros_like(weight), weight.detach().clone()
    optimizer = to_torch(AVERAGED, [weight])
    optimizer.step()
    with optimizer.averaged():
        weight.data.clamp_(-0.9, 0.9)
    assert torch.equal(weight, before)


def test_bare_parameters_that_never_get_a_gradient_are_heard_of():
    optimizer = to_torch("sgd", (model := nn.Linear(1, 1)).parameters())
    assign(model)
    with pytest.warns(OptiframeWarning, match="had a gradient in 100 steps"):
        for _ in range(100):
            train(model, optimizer)


def test_averaged_leaves_a_frozen_parameter_alone():
    model = torch.nn.Linear(2, 2)
    model.weight.requires_grad_(False)
    optimizer = to_torch({"name": "sgd", "moving_average": True}, model)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    version = model.weight._version
    with optimizer.averaged():
        assert [x.weights is None for x in optimizer.storage.kept] == [True, False]
    assert model.weight._version == version
