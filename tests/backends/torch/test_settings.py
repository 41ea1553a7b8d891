"""What a torch host reads and writes: the groups' keys, tensors, and the average."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR

import optiframe
from optiframe import OptiframeWarning, SpecError, checkpoint, to_torch
from optiframe_torch import Optimizer
from optiframe_torch.step.llvm import target
from support import make, run
from support.problem import draw
from support.settings import RULE_SPECS, moved


def weight(value=0.0):
    param = nn.Parameter(torch.tensor([value], dtype=torch.float64))
    param.grad = torch.ones_like(param)
    return param


@pytest.mark.parametrize("where", ["spec", "argument", "group"])
def test_a_tensor_rate_is_read_in_each_step(where):
    lr, param = torch.tensor(0.5), weight()
    optimizer = {
        "spec": lambda: to_torch({"name": "sgd", "lr": lr}, [param]),
        "argument": lambda: Optimizer([param], lr, spec="sgd"),
        "group": lambda: to_torch("sgd", [{"params": [param], "lr": lr}]),
    }[where]()
    optimizer.step()
    lr.fill_(0)
    optimizer.step()
    assert param.item() == -0.5
    optimizer.hyperparams["lr"] = 2
    optimizer.step()
    assert (param.item(), lr.item()) == (-2.5, 2)


def test_a_tensor_as_the_decay_is_followed_and_one_elsewhere_is_refused():
    decay, param = torch.tensor(0.5), weight(4)
    spec = {"name": "sgd", "lr": 1, "decoupled_weight_decay": decay}
    with pytest.raises(SpecError, match=r"\['clip_norm'\] would be read only once"):
        to_torch(spec | {"clip_norm": torch.tensor(9.0)}, [param])
    optimizer = to_torch(spec, [param])
    decay.fill_(0.25)
    optimizer.step()
    assert param.item() == 2


def two_groups(**spec):
    groups = [{"params": [weight()]}, {"params": [weight()], "lr": 0.25, "weight_decay": 0}]
    return to_torch({"name": "sgdw", "lr": 1, "weight_decay": 0.5, **spec}, groups)


def rates_and_decays(optimizer):
    return [(group["lr"], group["weight_decay"]) for group in optimizer.param_groups]


def test_the_groups_ratios_outlast_a_zero_a_reload_and_clear():
    optimizer, loaded = two_groups(), two_groups()
    optimizer.hyperparams.update(lr=0, weight_decay=0)
    loaded.load_state_dict(optimizer.state_dict())
    for each in (loaded, copy.deepcopy(optimizer)):
        each.hyperparams.update(lr=2, weight_decay=0.125)
        assert rates_and_decays(each) == [(2, 0.125), (0.5, 0)]
        each.hyperparams.clear()
        assert rates_and_decays(each) == [(1, 0.5), (0.25, 0)]


def test_clear_gives_each_group_what_it_was_made_with():
    groups = [{"params": [weight()], "lr": 1e-5, "eps": 0.5}, {"params": [weight()]}]
    optimizer = to_torch({"name": "adam", "lr": 1e-3}, groups)
    optimizer.hyperparams.update(lr=5e-6, eps=0.25)
    optimizer.add_param_group({"params": [weight()]})
    for each in (pickle.loads(pickle.dumps(optimizer)), optimizer):
        each.hyperparams.clear()
        each.add_param_group({"params": [weight()]})
        seen = [(x["lr"], x["eps"]) for x in each.param_groups]
        assert seen == [(1e-5, 0.5), *[(1e-3, 1e-8)] * 3]


def on_file(action, folder, optimizer):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    action(folder / "run", optimizer, params)


def test_the_groups_ratios_outlast_a_zero_in_the_portable_file(tmp_path):
    optimizer, loaded = two_groups(), two_groups()
    optimizer.hyperparams.update(lr=0, weight_decay=0)
    on_file(checkpoint.save, tmp_path, optimizer)
    on_file(checkpoint.load, tmp_path, loaded)
    assert rates_and_decays(loaded) == [(0, 0), (0, 0)]
    loaded.hyperparams.update(lr=2, weight_decay=0.125)
    assert rates_and_decays(loaded) == [(2, 0.125), (0.5, 0)]


def test_groups_that_share_a_tensor_rate_load_their_own_rates(tmp_path):
    on_file(checkpoint.save, tmp_path, two_groups())
    loaded = two_groups(lr=torch.tensor(1.0))
    loaded.param_groups[1]["lr"] = loaded.param_groups[0]["lr"]
    with pytest.warns(OptiframeWarning, match="no longer follow the tensor"):
        on_file(checkpoint.load, tmp_path, loaded)
    assert rates_and_decays(loaded) == [(1, 0.5), (0.25, 0)]


@pytest.mark.filterwarnings("error::optiframe.OptiframeWarning")
def test_the_portable_file_names_a_groups_flag_that_the_loader_lacks(tmp_path):
    optimizer, loaded = two_groups(momentum=0.5), two_groups(momentum=0.5)
    optimizer.param_groups[1]["nesterov"] = True
    on_file(checkpoint.save, tmp_path, optimizer)
    on_file(checkpoint.load, tmp_path, optimizer)
    with pytest.warns(OptiframeWarning, match="nesterov was True in the group of 1 and is now"):
        on_file(checkpoint.load, tmp_path, loaded)


def with_head(**head):
    groups = [{"params": [(name, weight())]} for name in ("body", "head")]
    spec = {"name": "sgdw", "lr": 1, "momentum": 0.5, "weight_decay": 0.5}
    return to_torch(spec | {"groups": [{"match": "head", **head}]}, groups)


def test_a_spec_groups_rate_reads_as_its_own_param_group_scales_it():
    optimizer = with_head(lr=4)
    optimizer.param_groups[1]["lr"] = 0.25
    optimizer.step()
    assert optimizer.hyperparams["groups[0].lr"] == 1
    assert optimizer.param_groups[1]["params"][0].item() == -1


@pytest.mark.filterwarnings("error::optiframe.OptiframeWarning")
@pytest.mark.parametrize(
    ("key", "head"),
    [
        ("weight_decay", {"weight_decay": 0.75}),
        ("momentum", {"rule": {"name": "sgdw", "momentum": 1}}),
    ],
)
def test_a_key_that_a_spec_group_overrules_is_refused(key, head):
    optimizer = with_head(**head)
    optimizer.hyperparams[key] = 0.25
    optimizer.param_groups[0][key] = 0.125
    optimizer.step()
    optimizer.param_groups[1][key] = 0.125
    with pytest.raises(SpecError, match=rf"param_groups\[1\].{key} would have no effect"):
        optimizer.step()
    optimizer.param_groups[1][key] = 0.25
    with_head(**head).load_state_dict(optimizer.state_dict())


@pytest.mark.filterwarnings("error::optiframe.OptiframeWarning")
def test_a_rate_argument_says_that_it_scales_a_groups_own_rate():
    spec = {"name": "sgd", "groups": [{"match": "head", "lr": 0.01}]}
    Optimizer({"head": weight()}, 0.1, spec=spec | {"lr": 0.1})
    with pytest.warns(OptiframeWarning, match=r"multiplies groups\[0\].lr by 100"):
        Optimizer({"head": weight()}, 0.1, spec=spec)


def test_a_group_that_joins_at_a_written_momentum_of_zero_can_leave_it():
    optimizer = two_groups(momentum=0.5)
    optimizer.hyperparams["momentum"] = 0
    optimizer.add_param_group({"params": [weight()]})
    optimizer.hyperparams["momentum"] = 0.25
    assert [group["momentum"] for group in optimizer.param_groups] == [0.25] * 3


def test_settings_move_between_one_group_and_several():
    spec = {"name": "adamw", "clip_norm": 1, "weight_decay": {"value": 0.5, "exclude": "b"}}
    several, one = (
        optiframe.Optimizer(spec, {"b": weight()}),
        make("numpy", spec, {"b": [0], "w": [0]}),
    )
    several.native.param_groups[0]["weight_decay"] = 0
    several.native.add_param_group({"params": [("w", weight())], "weight_decay": 0.25})
    fresh = one.state_dict()
    one.load_state_dict(several.state_dict())
    assert one.hyperparams["weight_decay"] == 0.25
    several.hyperparams["clip_norm"] = 0.125
    several.load_state_dict(fresh)
    assert several.hyperparams["clip_norm"] == 1
    assert rates_and_decays(several.native) == [(1e-3, 0), (1e-3, 0.25)]


def test_groups_show_where_a_schedule_stands_and_a_write_takes_over():
    beta = {"schedule": "linear", "start": 0.5, "end": 0.9, "steps": 4}
    optimizer = to_torch({"name": "adam", "betas": [beta, 0.99]}, [weight()])
    optimizer.step()
    assert optimizer.param_groups[0]["betas"] == pytest.approx((0.6, 0.99))
    logged = optimizer.param_groups[0]["betas"]
    assert pickle.loads(pickle.dumps(logged)) == copy.deepcopy(logged) == logged
    resumed = to_torch(optimizer.spec, [weight()])
    resumed.load_state_dict(optimizer.state_dict())
    for each in (resumed, copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        each.param_groups[0]["params"][0].grad = weight().grad
        each.step()
        assert each.param_groups[0]["betas"][0] == pytest.approx(0.7)
    optimizer.param_groups[0]["betas"] = (0.25, 0.99)
    optimizer.step()
    assert optimizer.hyperparams["betas"] == optimizer.param_groups[0]["betas"] == (0.25, 0.99)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("betas", (0.9, 1.5), r"param_groups\[0\].betas"),
        ("eps", -1.0, r"param_groups\[0\].eps"),
        ("momentum", 0.9, "adam has no such option"),
        ("clip_norm", 2.0, "optimizer.hyperparams"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused_before_anything_moves(key, value, message):
    optimizer = to_torch({"name": "adam", "clip_norm": 1}, [param := weight()])
    optimizer.param_groups[0][key] = value
    with pytest.raises(SpecError, match=message):
        optimizer.step()
    assert param.item() == 0


def test_a_written_rate_keeps_the_groups_ratios_and_other_settings_go_to_all():
    groups = [{"params": [weight()], "lr": 0.5, "weight_decay": 0}, {"params": [weight()], "lr": 2}]
    optimizer = to_torch("adamw", groups)
    optimizer.hyperparams.update(lr=1, weight_decay=0.25, eps=0.125)
    optimizer.add_param_group({"params": [weight()], "weight_decay": 0, "lr": 8})
    seen = [(x["lr"], x["weight_decay"], x["eps"]) for x in optimizer.param_groups]
    assert seen == [(1, 0, 0.125), (4, 0.25, 0.125), (8, 0, 0.125)]


@pytest.mark.parametrize("way", ["state_dict", "pickle", "portable"])
def test_each_groups_settings_are_saved(way):
    def build():
        params = {name: weight() for name in "ab"}
        return optiframe.Optimizer({"name": "adam", "clip_norm": 9}, params)

    def split(common):
        native = common.native
        native.add_param_group({"params": [("b", native.param_groups[0]["params"].pop())]})
        native.param_groups[0]["param_names"].pop()
        return common

    source, target = split(build()), split(build())
    source.native.param_groups[1].update(betas=(0.5, 0.25), eps=0.125, lr=0.5)
    source.hyperparams["clip_norm"] = 0.75
    loaded = target.native
    if way == "state_dict":
        torch.save(source.native.state_dict(), buffer := io.BytesIO())
        loaded.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
    elif way == "pickle":
        loaded = pickle.loads(pickle.dumps(source.native))
    else:
        target.load_state_dict(source.state_dict())
    seen = [(x["lr"], x["betas"], x["eps"]) for x in loaded.param_groups]
    assert seen == [(1e-3, (0.9, 0.999), 1e-8), (0.5, (0.5, 0.25), 0.125)]
    assert loaded.hyperparams["clip_norm"] == 0.75


@pytest.mark.parametrize("name", RULE_SPECS)
def test_no_written_value_compiles_or_plans_again(name):
    spec = RULE_SPECS[name]
    start, grads = draw(8)
    optimizer = make("torch", spec, start)
    run(optimizer, grads)
    before = target.kernel.cache_info().misses, optimizer.driver.plan
    written = moved(optimizer.hyperparams)
    if name == "rprop":
        del written["lr"]  # Only its first update reads that.
    optimizer.hyperparams.update(written)
    run(optimizer, grads)
    assert (target.kernel.cache_info().misses, optimizer.driver.plan) == before


@pytest.mark.parametrize("path", [None, "without_llvmlite", "as_on_a_device"])
@pytest.mark.parametrize(("name", "options"), [("AdamW", {}), ("SGD", {"momentum": 0.9})])
def test_many_groups_under_one_cycle_with_absent_gradients(name, options, path, request):
    if path:
        request.getfixturevalue(path)
    start, grads = draw(20, dict.fromkeys(range(12), (3,)))
    present = np.random.default_rng(0).random((20, 12)) < 0.6

    def train(build):
        params = [nn.Parameter(torch.tensor(x)) for x in start.values()]
        optimizer = build([{"params": params[i : i + 2]} for i in range(0, 12, 2)])
        momenta = [0.8 + 0.01 * i for i in range(6)]
        scheduler = OneCycleLR(optimizer, [0.1, 0.2] * 3, 20, base_momentum=momenta)
        for grad, flags in zip(grads, present, strict=True):
            for param, value, flag in zip(params, grad.values(), flags, strict=True):
                param.grad = torch.tensor(value) if flag else None
            optimizer.step()
            scheduler.step()
        return params

    ours = train(lambda groups: to_torch({"name": name, **options}, groups))
    theirs = train(lambda groups: getattr(torch.optim, name)(groups, **options))
    torch.testing.assert_close(ours, theirs, atol=1e-12, rtol=0)


def test_the_average_is_a_target_network_without_a_copy():
    model = nn.Linear(1, 1, bias=False)
    optimizer = to_torch({"name": "sgd", "lr": 1, "moving_average": {"decay": 0.5}}, model)
    nn.init.constant_(model.weight, 4)
    target, x = optimizer.average, torch.ones(1)
    for expected in (3.5, 2.75):
        optimizer.zero_grad()
        value = model(x)  # Reading the average in mid-graph leaves the graph whole.
        (value + torch.func.functional_call(model, optimizer.average, x)).backward()
        optimizer.step()
        assert target["weight"].item() == expected
    assert target["weight"].data_ptr() == optimizer.state[model.weight]["average"].data_ptr()


def test_an_average_that_is_held_follows_a_load():
    optimizer = to_torch(
        {"name": "sgd", "lr": 2, "moving_average": {"decay": 0.5}}, {"w": weight()}
    )
    empty = optimizer.state_dict()
    target = optimizer.average
    optimizer.step()
    saved = optimizer.state_dict()
    optimizer.load_state_dict(empty)
    assert target["w"].item() == -2
    optimizer.load_state_dict(saved)
    optimizer.step()
    assert target["w"].item() == -2.5


def test_the_native_optimizer_resets_a_layer_as_a_stock_one_would_be():
    def train(build, reset):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)).double()
        optimizer = build(model)
        for step in range(6):
            if step == 3:
                reset(optimizer, model)
            optimizer.zero_grad()
            model(torch.ones(2).double()).square().backward()
            optimizer.step()
        return list(model.parameters())

    ours = train(lambda model: to_torch("adam", model), lambda o, _: o.reset("1"))
    theirs = train(
        lambda model: torch.optim.Adam(model.parameters()),
        lambda o, model: list(map(o.state.pop, model[1].parameters())),
    )
    torch.testing.assert_close(ours, theirs, atol=1e-14, rtol=0)
