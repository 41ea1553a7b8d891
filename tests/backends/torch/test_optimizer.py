"""The torch optimizer as hosts use it."""

import copy
import io
import pickle

import numpy as np
import pytest
import pytorch_optimizer
import torch
from torch import nn

import optiframe
import optiframe_torch
from optiframe import CheckpointError, SpecError, to_torch
from support.problem import FULL_CHAIN

CHAIN = {"name": "nadam", **FULL_CHAIN}


def network(dtype=torch.float64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Linear(4, 2)).to(dtype)


def train(model, optimizer, steps, scheduler=None):
    x = torch.linspace(-1, 1, 15).reshape(5, 3).sin().to(model[0].weight.dtype)
    for _ in range(steps):
        optimizer.zero_grad()
        (model(x) - 1).square().mean().backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def weight(value=0.0, grad=1.0):
    param = nn.Parameter(torch.tensor([value], dtype=torch.float64))
    param.grad = torch.full_like(param, grad)
    return param


def through_a_file(state):
    buffer = io.BytesIO()
    torch.save(state, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=True)


@pytest.mark.parametrize(
    "form",
    [
        lambda m: m,
        nn.Module.parameters,
        nn.Module.named_parameters,
        lambda m: [{"params": m.parameters()}],
    ],
)
def test_takes_what_torch_takes_as_one_flat_group(form):
    model, stock = network(), network()
    optimizer = optiframe_torch.Optimizer(form(model), lr=0.1, spec="adamw")
    assert isinstance(optimizer, torch.optim.Optimizer)
    assert len(optimizer.param_groups) == 1
    expected = train(stock, torch.optim.AdamW(stock.parameters(), lr=0.1), 5)
    torch.testing.assert_close(train(model, optimizer, 5), expected, atol=1e-12, rtol=0)


def test_groups_and_added_groups_keep_their_settings():
    def run(build):
        model = network()
        first = {"params": model[0].parameters(), "lr": 0.1, "betas": (0.5, 0.8), "weight_decay": 0}
        optimizer = build([first, {"params": model[1].parameters(), "weight_decay": 0.5}])
        optimizer.add_param_group({"params": model[2].parameters(), "eps": 0.1})
        return train(model, optimizer, 5)

    torch.testing.assert_close(
        run(lambda p: to_torch("adamw", p)), run(torch.optim.AdamW), atol=1e-12, rtol=0
    )


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ({"weight_decay": 0.1}, "ambiguous"),
        ({"clip_norm": 1.0}, "put it in the spec"),
        ({"differentiable": True}, "not differentiable"),
        ({"eps": -1}, "eps: got -1"),
        ({"momentum": 0.9}, "adam has no such option"),
    ],
)
def test_a_group_setting_that_cannot_be_honoured_is_refused(group, message):
    with pytest.raises(SpecError, match=message):
        to_torch("adam", [{"params": [weight()], **group}])


@pytest.mark.parametrize("cls", [torch.optim.AdamW, torch.optim.SGD, torch.optim.NAdam])
def test_one_cycle_drives_the_rate_and_the_momentum(cls):
    def run(build):
        model = network()
        optimizer = build(model.parameters())
        return train(model, optimizer, 12, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 13))

    # Stock NAdam keeps a product in float32.
    torch.testing.assert_close(
        run(lambda p: to_torch(cls.__name__, p)), run(cls), atol=1e-7, rtol=0
    )


def test_a_scheduler_over_a_schedule_multiplies_and_warns_once():
    param = weight()
    optimizer = to_torch(
        {"name": "sgd", "lr": {"schedule": "exponential", "peak": 1, "rate": 0.5}}, [param]
    )
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with pytest.warns(optiframe.OptiframeWarning, match="scheduled twice") as caught:
        for _ in range(5):
            optimizer.step()
            scheduler.step()
    assert len(caught) == 1
    assert param.item() == pytest.approx(-sum(0.25**n for n in range(5)))


@pytest.mark.filterwarnings("error")
def test_a_pause_at_the_rate_0_is_no_second_schedule():
    param = weight()
    optimizer = to_torch(
        {"name": "sgd", "lr": {"schedule": "exponential", "peak": 1, "rate": 0.5}}, [param]
    )
    for rate in (0.0, 1.0, 0.0, 1.0):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
    assert param.item() == -(0.5 + 0.125)


def test_hooks_are_called_once_and_the_profiler_sees_the_step():
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    optimizer = to_torch({"name": "sgd", "lookahead": True}, [weight()])
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for register in (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        register_optimizer_step_pre_hook,
    ):
        calls = []
        with register(lambda *args, calls=calls: calls.append(args[0])):
            optimizer.step()
        assert calls == [optimizer]
    with torch.profiler.profile() as profile:
        optimizer.step()
    assert any(event.name.startswith("Optimizer.step") for event in profile.events())


def test_the_closure_runs_first_with_gradients_enabled():
    param = weight(grad=100)
    optimizer = to_torch({"name": "sgd", "lr": 1, "clip_norm": 1}, [param])

    def closure():
        optimizer.zero_grad()
        loss = (-3 * param).sum() + 7
        loss.backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure).item() == 7
    assert (param.item(), param.grad.item()) == (1, -3)


def test_grad_scaler_unscales_before_clipping_and_skips_overflow():
    param = nn.Parameter(torch.zeros(1))
    optimizer = to_torch({"name": "sgd", "lr": 1, "clip_norm": 1}, [param])
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for gradient in (0.5, np.inf, 0.5):
        optimizer.zero_grad()
        scaler.scale((gradient * param).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (param.item(), optimizer.metrics["step"]) == (-1, 2)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_continues_alone(clone):
    model = network()
    optimizer = to_torch(CHAIN, model)
    train(model, optimizer, 7)
    twin = clone((model, optimizer))
    assert torch.equal(train(*twin, 9), train(model, optimizer, 9))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("steps", [0, 1, 7])
def test_a_state_dict_continues_bit_for_bit(dtype, steps):
    spec = CHAIN | {"lr": {"schedule": "linear", "peak": 0.1, "steps": 50, "unit": "episodes"}}
    model = network(dtype)
    optimizer = to_torch(spec, model)
    optimizer.param_groups[0]["lr"] = np.float64(0.05)
    optimizer.advance(episodes=np.int64(20))
    train(model, optimizer, steps)
    twin = copy.deepcopy(model)
    resumed = to_torch(spec, twin)
    through_a_file(optimizer.state_dict())
    resumed.load_state_dict(optimizer.state_dict())  # Shares no memory with it.
    assert torch.equal(train(twin, resumed, 9), train(model, optimizer, 9))


def test_a_written_rate_reaches_the_optimizer_after_loading():
    param = weight()
    optimizer = to_torch({"name": "sgd", "lr": 1, "lookahead": True}, [param])
    optimizer.step()
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    optimizer.param_groups[0]["lr"] = 0.01
    optimizer.step()
    assert param.item() == -1.01


def test_state_is_matched_by_name():
    x, y, spec = weight(grad=1), weight(grad=2), {"name": "sgd", "momentum": 0.9}
    optimizer = to_torch(spec, [("x", x), ("y", y)])
    optimizer.step()
    reordered = to_torch(spec, [("y", y), ("x", x)])
    reordered.load_state_dict(optimizer.state_dict())
    assert (reordered.state[x]["momentum_buffer"].item(), reordered.metrics["step"]) == (1, 1)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (
            lambda: pytorch_optimizer.Lion([weight()]),
            "neither by optiframe nor by torch.optim's",
        ),
        (lambda: torch.optim.RMSprop([weight()]), "torch's RMSprop, which rmsprop can go on"),
        (lambda: torch.optim.Adamax([weight()]), "but not adam. Use the stock optimizer's spec"),
        (lambda: to_torch("adamax", [weight()]), "rule adamax"),
        (lambda: to_torch({"name": "adam", "lookahead": True}, [weight()]), "slots"),
        (lambda: to_torch("adam", [weight(), weight()]), "groups hold"),
        (lambda: to_torch("adam", [("other", weight())]), "do not match"),
    ],
)
def test_a_state_dict_that_does_not_fit_changes_nothing(other, message):
    optimizer, source = to_torch("adam", [("w", weight())]), other()
    optimizer.step()
    source.step()
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(CheckpointError, match=message):
        optimizer.load_state_dict(source.state_dict())
    assert optimizer.state_dict() == before


def test_emptying_one_entry_keeps_the_count():
    params = [weight(), weight()]
    optimizer = to_torch("adam", params)
    optimizer.step()
    optimizer.state[params[0]].clear()
    optimizer.step()
    assert optimizer.metrics["step"] == 2


def test_state_loads_after_an_option_was_turned_off():
    optimizer = to_torch({"name": "sgd", "momentum": 0.9}, [weight()])
    optimizer.step()
    optimizer.param_groups[0]["momentum"] = 0
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.metrics["step"] == 1


def test_parameters_that_share_memory_each_get_their_update():
    first = nn.Parameter(torch.zeros(2, 3))
    second = nn.Parameter(first.data.t())
    first.grad, second.grad = torch.ones(2, 3), torch.full((3, 2), 2.0)
    to_torch({"name": "sgd", "lr": 1}, [first, second]).step()
    assert first.unique().tolist() == [-3]


def test_emptying_the_state_restarts_the_optimizer():
    param = weight()
    optimizer = to_torch({"name": "adam", "lr": 1, "eps": 0}, [param])
    optimizer.step()
    optimizer.state = type(optimizer.state)(dict)
    param.grad *= -5
    optimizer.step()
    assert (param.item(), optimizer.metrics["step"]) == (pytest.approx(0), 1)


def test_the_gpt_recipe_finds_roles_in_real_layers():
    layers = {
        "head": nn.Linear(4, 9, bias=False),
        "tokens": nn.Embedding(9, 4),
        "conv": type("NormedConv", (nn.Conv1d,), {})(4, 4, 3),
        "gru": nn.GRU(4, 4),
        "attention": nn.MultiheadAttention(4, 2, add_bias_kv=True),
        "norm": nn.LayerNorm((2, 4)),
        "rms": nn.RMSNorm(4),
    }
    model = nn.ModuleDict(layers)
    model.head.weight = model.tokens.weight
    for param in model.parameters():
        nn.init.ones_(param)
        param.grad = torch.zeros_like(param)
    to_torch(optiframe.Spec("gpt2").to_dict() | {"lr": 1}, model).step()
    decayed = {name for name, param in model.named_parameters() if (param != 1).any()}
    assert decayed == {
        "conv.weight",
        "gru.weight_ih_l0",
        "gru.weight_hh_l0",
        "attention.in_proj_weight",
        "attention.out_proj.weight",
    }


def test_selectors_that_bare_parameters_cannot_serve_are_reported():
    with pytest.raises(SpecError, match="needs parameter names"):
        to_torch({"name": "sgd", "groups": [{"match": "head", "frozen": True}]}, [weight()])
    with pytest.raises(SpecError, match="Pass the model"):
        to_torch("gpt2", network().parameters())


def test_averaged_evaluation_sees_the_current_buffers():
    model = nn.BatchNorm1d(1, eps=1e-12).eval()
    optimizer = to_torch({"name": "sgd", "moving_average": True}, model)
    model.running_mean.fill_(5)
    with optimizer.averaged():
        assert model(torch.zeros(1, 1)).item() == -5


def sparse_run(build, sparse=True):
    torch.manual_seed(0)
    table = nn.Embedding(50, 3, sparse=sparse).double()
    optimizer = build(table)
    for _ in range(12):
        optimizer.zero_grad()
        table(torch.randint(50, (8,))).square().sum().backward()
        optimizer.step()
    return table.weight.detach()


def test_lazyadam_is_sparse_adam():
    ours = sparse_run(lambda m: to_torch({"name": "lazyadam", "lr": 0.1}, m))
    stock = sparse_run(lambda m: torch.optim.SparseAdam(m.parameters(), 0.1))
    torch.testing.assert_close(ours, stock, atol=1e-12, rtol=0)


@pytest.mark.parametrize(
    "spec", [{"name": "lazyadam", "accumulate": 1}, {"name": "lazyadam"}, {"name": "adam"}]
)
def test_sparse_gradients_act_as_their_dense_form_under_the_chain(spec):
    results = [
        sparse_run(lambda m: to_torch(FULL_CHAIN | spec, m), sparse) for sparse in (True, False)
    ]
    torch.testing.assert_close(*results, atol=1e-12, rtol=0)


def test_lazyadam_touches_only_the_rows_present():
    table = nn.Embedding(100_000, 4, sparse=True)
    optimizer = to_torch({"name": "lazyadam", "clip_norm": 1}, table)
    table(torch.tensor([3, 5, 3])).sum().backward()
    optimizer.step()
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 10_000
