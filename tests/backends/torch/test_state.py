"""What hosts do to a torch optimizer's `state` and `param_groups`, beside a stock optimizer."""

import copy
import gc
import multiprocessing
import pickle
import threading
import weakref

import pytest
import torch
from torch import nn

import optiframe
from optiframe import checkpoint, to_torch

ADAM = {"name": "adam", "lr": 0.1}


@pytest.fixture(params=[None, "without_llvmlite", "as_on_a_device"])
def path(request):
    if request.param:
        request.getfixturevalue(request.param)


def weights(count, size=2):
    params = [nn.Parameter(torch.zeros(size, dtype=torch.float64)) for _ in range(count)]
    for param in params:
        param.grad = torch.ones_like(param)
    return params


def zero_in_place(optimizer, params):
    for value in optimizer.state[params[0]].values():
        if torch.is_tensor(value):
            value.zero_()


def swap_entries(optimizer, params):
    state = optimizer.state
    state[params[0]], state[params[1]] = state[params[1]], state[params[0]]


def move_entry_to_a_new_tensor(optimizer, params):
    old, params[0] = params[0], nn.Parameter(params[0].detach() + 1)
    optimizer.state[params[0]] = optimizer.state.pop(old)
    optimizer.param_groups[0]["params"][0] = params[0]


def assign_groups(optimizer, params):
    settings = optimizer.param_groups[0]
    optimizer.param_groups = [
        settings | {"params": [params[2], params[1]], "lr": 0.3},
        settings | {"params": [params[0]], "eps": 0.5},
    ]


def drop_a_parameter(optimizer, params):
    del optimizer.state[optimizer.param_groups[0]["params"].pop(0)]


def rebuild_groups(optimizer, params):
    optimizer.param_groups = []
    optimizer.add_param_group({"params": params[::-1], "lr": 0.2})


EDITS = {
    "delete": lambda o, p: o.state.pop(p[0]),
    "empty": lambda o, p: o.state[p[0]].clear(),
    "replace": lambda o, p: o.state.update({p[0]: {}}),
    "assign a tensor": lambda o, p: o.state[p[0]].update(step=torch.tensor(0.0)),
    "fill": lambda o, p: o.state[p[0]]["step"].fill_(1000),
    "copy an entry": lambda o, p: o.state.update({p[1]: copy.deepcopy(o.state[p[0]])}),
    "zero the data": lambda o, p: o.state[p[1]]["step"].data.zero_(),
    "add a group": lambda o, p: o.add_param_group({"params": p[2]}),
    "append": lambda o, p: o.param_groups[0]["params"].append(p[2]),
    **{
        edit.__name__: edit
        for edit in (
            zero_in_place,
            swap_entries,
            move_entry_to_a_new_tensor,
            assign_groups,
            drop_a_parameter,
            rebuild_groups,
        )
    },
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("saved", [False, True])
def test_an_edit_does_what_it_does_to_a_stock_optimizer_and_the_run_goes_on(edit, saved, path):
    def train(build):
        params = weights(3)
        optimizer = build(params[:2])
        for step in range(12):
            if step == 6:
                EDITS[edit](optimizer, params)
                if saved:
                    optimizer.load_state_dict(optimizer.state_dict())
            for number, param in enumerate(params):
                param.grad = None if (number, step) == (1, 2) else (param.detach() + step).cos()
            optimizer.step()
        held = [param for group in optimizer.param_groups for param in group["params"]]
        return optimizer, (params, [int(optimizer.state[param]["step"]) for param in held])

    ours, result = train(lambda params: to_torch(ADAM, params))
    expected = train(lambda params: torch.optim.Adam(params, 0.1))[1]
    torch.testing.assert_close(result, expected, atol=1e-12, rtol=0)
    assert ours.metrics["step"] == 12


def test_a_count_written_as_a_number_leaves_the_schedule_and_the_average_alone(path):
    rate = {"schedule": "exponential", "peak": 8, "rate": 0.5}
    spec = ADAM | {"lr": rate, "betas": [0, 0], "eps": 0, "moving_average": {"decay": 0.5}}
    params = weights(3)
    params[2].grad = None
    optimizer = to_torch(spec, params)
    optimizer.step()
    optimizer.state[params[0]]["step"] = 0
    optimizer.step()
    assert [optimizer.state[param]["step"].item() for param in params] == [1, 2, 0]
    assert (params[0][0].item(), optimizer.state[params[0]]["average"][0].item()) == (-12, -8)
    optimizer.state[params[0]]["step"] = -1
    with pytest.raises(ValueError, match="step of 0 is -1"):
        optimizer.step()


def test_an_assigned_group_gets_the_defaults_and_keeps_its_roles():
    model = nn.Sequential(nn.Embedding(2, 2), nn.Linear(2, 2))
    spec = {"name": "sgdw", "lr": 1, "weight_decay": {"value": 1, "exclude": "embedding"}}
    optimizer = to_torch(spec, model)
    optimizer.param_groups = [{"params": [model[1].weight, model[0].weight]}]
    for param in model.parameters():
        param.grad = torch.zeros_like(param)
    optimizer.step()
    assert [bool(param.any()) for param in model.parameters()] == [True, False, True]


def test_a_replaced_state_brings_its_own_run(path):
    optimizer = to_torch(ADAM, params := weights(2))
    optimizer.step()
    earlier = {param: copy.deepcopy(optimizer.state[param]) for param in params}
    optimizer.step()
    optimizer.state = earlier
    assert optimizer.metrics["step"] == 1


def test_a_parameter_without_gradients_does_not_hold_a_run_back(path):
    params = weights(2)
    params[1].grad = None
    optimizer = to_torch(ADAM, params)
    optimizer.step()
    earlier = copy.deepcopy(optimizer.state[params[0]])
    optimizer.step()
    optimizer.state[params[0]] = earlier
    assert optimizer.metrics["step"] == 1
    del optimizer.state[params[0]]
    assert optimizer.metrics["step"] == 0


def test_any_entry_has_slots_when_a_host_asks_and_pickles_as_plain_data(path):
    params = weights(2)
    params[1].grad = None
    optimizer = to_torch(ADAM, params)
    optimizer.step()
    assert list(optimizer.state[params[1]]) == ["step"]
    entry = pickle.loads(pickle.dumps(optimizer.state[params[1]]))
    assert (type(entry), type(entry["step"])) == (dict, torch.Tensor)
    for param in params:
        optimizer.state[param]["exp_avg"].fill_(3)
    params[1].grad = torch.ones_like(params[1])
    optimizer.step()
    assert optimizer.state[params[1]]["exp_avg"][0].item() == pytest.approx(2.8)
    with pytest.raises(KeyError):
        optimizer.state[params[1]]["momentum_buffer"]


@pytest.mark.parametrize("dropped", [0, 1])
def test_a_state_dict_loads_without_one_of_its_entries(dropped):
    optimizer = to_torch(ADAM, weights(2))
    optimizer.step(), optimizer.step()
    saved = optimizer.state_dict()
    del saved["state"][dropped]
    optimizer = to_torch(ADAM, params := weights(2))
    optimizer.load_state_dict(saved)
    optimizer.step()
    assert [optimizer.state[params[i]]["step"] for i in (dropped, 1 - dropped)] == [1, 3]
    assert optimizer.metrics["step"] == 3 and "run_counters" not in optimizer.param_groups[0]


def test_a_damaged_count_is_refused_before_anything_changes():
    optimizer = to_torch(ADAM, weights(2))
    optimizer.step()
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][1]["step"] = -1
    optimizer.step()
    with pytest.raises(optiframe.CheckpointError, match="step of 1 is -1"):
        optimizer.load_state_dict(saved)
    assert optimizer.metrics["step"] == 2


def test_a_resized_layer_keeps_its_name_and_role():
    model = nn.Sequential(nn.Embedding(2, 2), nn.Linear(2, 2))
    spec = {"name": "sgdw", "lr": 1, "weight_decay": {"value": 1, "exclude": "embedding"}}
    optimizer = to_torch(spec, model)
    table = optimizer.param_groups[0]["params"][0] = nn.Parameter(torch.ones(3, 2))
    table.grad = torch.zeros(3, 2)
    optimizer.step()
    assert table.all() and next(iter(optimizer.paths())) == "0.weight"


def test_names_stay_with_their_tensors_when_groups_change():
    params = weights(4)
    optimizer = optiframe.Optimizer(ADAM, params[:3])
    optimizer.native.param_groups[0]["params"].pop(0)
    optimizer.native.add_param_group({"params": params[3]})
    assert list(optimizer.state_dict()["params"]) == ["1", "2", "3"]

    tree = {"a": torch.zeros(1), "b": torch.ones(1)}
    optimizer = optiframe.Optimizer(ADAM | {"moving_average": True}, tree)
    optimizer.native.param_groups[0]["params"].reverse()
    assert optimizer.average == tree


def test_parameters_can_be_swapped_as_sharded_modules_do():
    optimizer = to_torch({"name": "sgd", "lr": 1}, params := weights(1))
    params[0].grad = None
    torch.utils.swap_tensors(params[0], nn.Parameter(torch.ones(2)))
    params[0].grad = torch.ones(2)
    optimizer.step()
    assert not params[0].any()


def test_the_state_can_be_read_under_inference_mode(path):
    optimizer = to_torch(ADAM, params := weights(1))
    with torch.inference_mode():
        assert optimizer.metrics["step"] == 0
    optimizer.step()
    assert optimizer.state[params[0]]["step"] == 1


def test_an_optimizer_of_no_parameters_can_be_copied():
    assert copy.deepcopy(to_torch(ADAM, [{"params": []}])).metrics["step"] == 0


def test_a_step_that_a_host_has_wrapped_is_called_plainly():
    optimizer = optiframe.Optimizer(ADAM, weights(1))
    step = optimizer.native.step
    optimizer.native.step = lambda closure=None: step(closure)
    optimizer.step()
    assert optimizer.metrics["step"] == 1


def test_torchs_fused_adam_is_not_given_a_negative_view():
    param = nn.Parameter(torch.zeros(1))
    param.grad = torch.tensor([1j]).conj().imag
    to_torch(ADAM, [param]).step()
    assert param.item() == pytest.approx(0.1)


@pytest.mark.parametrize("how", ["clear", "delete"])
def test_dropping_the_state_frees_its_memory_at_once(how, path):
    optimizer = to_torch(ADAM | {"accumulate": 2, "lookahead": True}, params := weights(2))
    optimizer.step(), optimizer.step()
    entry = optimizer.state[params[0]]
    storages = [weakref.ref(entry[name].untyped_storage()) for name in ("exp_avg", "accumulated")]
    del entry
    gc.disable()
    try:
        assert all(storage() is not None for storage in storages)
        if how == "clear":
            optimizer.state.clear()
        else:
            del optimizer
        assert [storage() for storage in storages] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("what", ["gradient", "slot", "parameter"])
def test_a_lazy_negative_view_has_its_true_sign(what):
    (param,) = weights(1)
    optimizer = to_torch({"name": "sgd", "lr": 1, "momentum": 0.5}, [param])
    optimizer.step()
    if what == "gradient":
        param.grad = torch._neg_view(param.grad)
    elif what == "slot":
        entry = optimizer.state[param]
        entry["momentum_buffer"] = torch._neg_view(entry["momentum_buffer"])
    else:
        param.data = torch._neg_view(param.data)
    optimizer.step()
    assert param[0].item() == {"gradient": -0.5, "slot": -1.5, "parameter": -0.5}[what]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_while_another_thread_steps_can_step():
    inside, release = threading.Event(), threading.Event()

    def rate(count):
        if threading.current_thread().name == "stepping":
            inside.set()
            release.wait(60)
        return 1.0

    (param,) = weights(1)
    optimizer = to_torch({"name": "sgd", "lr": rate}, [param.share_memory_()])
    threading.Thread(target=optimizer.step, name="stepping").start()
    assert inside.wait(60)
    threading.Timer(0.2, release.set).start()
    child = multiprocessing.get_context("fork").Process(target=optimizer.step, daemon=True)
    child.start()
    child.join(30)
    child.kill()
    assert (child.exitcode, param[0].item()) == (0, -2)


def grouped(rates):
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
    groups = [{"params": x.parameters(), "lr": rate} for x, rate in zip(model, rates, strict=True)]
    return to_torch("adam", groups), model


def test_each_groups_rate_is_saved_and_loads_during_a_warm_up(tmp_path):
    optimizer, model = grouped([0.5, 0.05])
    for group, rate in zip(optimizer.param_groups, [0.1, 0.001], strict=True):
        group["lr"] = rate
    checkpoint.save(tmp_path / "groups", optimizer, model)
    optimizer, model = grouped([0.5, 0.05])
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)
    checkpoint.load(tmp_path / "groups", optimizer, model)
    assert [group["lr"] for group in optimizer.param_groups] == [0.1, 0.001]

    with pytest.warns(optiframe.OptiframeWarning, match=r"rates \[0.001, 0.1\] share one"):
        checkpoint.load(tmp_path / "groups", single := to_torch("adam", model), model)
    checkpoint.save(tmp_path / "single", single, model)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0)
    checkpoint.load(tmp_path / "single", optimizer, model)  # The groups keep their first ratio.
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([0.1, 0.01])


def test_a_cohort_with_equal_counts_shares_its_scalars(path, monkeypatch):
    calls, rule = [], type(optiframe.Spec("adam").rule)
    optimizer, scalars = to_torch(ADAM, params := weights(30)), rule.scalars
    optimizer.step()
    monkeypatch.setattr(rule, "scalars", lambda *args: calls.append(1) or scalars(*args))
    optimizer.step()
    assert len(calls) == 1
    optimizer.state[params[3]]["step"].zero_()
    optimizer.step()
    on_host = optimizer.state[params[0]]["step"].__class__ is torch.Tensor
    assert len(calls) == (3 if on_host else 2)  # On a device they are one vector.
