"""`state` holds only tensors, which change in place and which others may hold too."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint import state_dict as distributed

from optiframe import NonFiniteError, to_torch
from support import release

pytestmark = pytest.mark.usefixtures("either_place")

ADAM = {"name": "adam", "lr": 0.1}
HALVING = {"schedule": "exponential", "peak": 8, "rate": 0.5}
SIGNS = {"name": "adam", "lr": HALVING, "betas": [0, 0], "eps": 0}


def weight():
    param = nn.Parameter(torch.zeros(2))
    param.grad = torch.ones(2)
    return param


def steps(optimizer, count):
    for param in optimizer.param_groups[0]["params"]:
        param.grad = torch.ones_like(param)
    for _ in range(count):
        optimizer.step()


def a3c_entry(*further):
    slots = {name: torch.zeros(2) for name in ("exp_avg", "exp_avg_sq", *further)}
    return {"step": torch.zeros(1), **slots}


@pytest.mark.parametrize("in_shared_memory", [True, False])
@pytest.mark.parametrize("same_dict", [True, False])
def test_two_adams_that_hold_one_entry_are_one_adam(in_shared_memory, same_dict):
    param, entry = weight(), a3c_entry()
    for value in entry.values() if in_shared_memory else ():
        value.share_memory_()
    count, workers = entry["step"], [to_torch(ADAM, [param]) for _ in range(2)]
    for worker in workers:
        worker.state[param] = entry if same_dict else dict(entry)
    for worker in workers * 2:
        worker.step()
    assert (param[0].item(), count.item()) == (pytest.approx(-0.4), 4)
    assert [worker.metrics["step"] for worker in workers] == [4, 4]


def test_workers_share_the_schedule_and_do_not_start_the_average_again():
    param, entry = weight(), a3c_entry("average")
    workers = [to_torch(SIGNS | {"moving_average": {"decay": 0.5}}, [param]) for _ in range(3)]
    for worker in workers:
        worker.state[param] = dict(entry)
    assert workers[1].metrics["step"] == 0  # The third first looks after the others have stepped.
    for worker in workers:
        worker.step()
    assert (param[0].item(), entry["average"][0].item()) == (-14, -11)


def test_an_optimizer_can_take_another_ones_state():
    param = weight()
    first, second = (to_torch(SIGNS, [param]) for _ in range(2))
    first.step()
    second.state = first.state
    for optimizer in (second, first, second):
        optimizer.step()
    assert (param[0].item(), first.metrics["step"], first.state[param]["step"]) == (-15, 4, 4)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.long)])
def test_processes_go_on_with_one_run(method):
    optimizer = to_torch(SIGNS, [param := weight().share_memory_()])
    optimizer.step()
    for value in optimizer.state[param].values():
        value.share_memory_()
    for _ in range(2):
        child = torch.multiprocessing.get_context(method).Process(target=optimizer.step)
        if method == "spawn":  # A gradient does not travel.
            child = type(child)(target=release.step_by_cosine, args=(optimizer,))
        child.start()
        child.join(120)
        assert child.exitcode == 0
    before = param[0].item()
    optimizer.step()
    assert (before - param[0].item(), optimizer.state[param]["step"]) == (1, 4)
    assert optimizer.metrics["step"] == 4


def test_shared_moments_of_another_dtype_are_refused():
    param = nn.Parameter(torch.zeros(2, dtype=torch.float64)).share_memory_()
    optimizer = to_torch(ADAM, [param])
    optimizer.state[param] = {name: x.share_memory_() for name, x in a3c_entry().items()}
    with pytest.raises(TypeError, match="would end the sharing"):
        steps(optimizer, 1)


@pytest.mark.parametrize("zero", [torch.Tensor.zero_, lambda x: x.data.mul_(0)])
def test_zeroing_an_entry_of_the_state_dict_restarts_the_layer_and_not_the_run(zero):
    optimizer = to_torch(ADAM | {"lr": HALVING}, [param := weight()])
    steps(optimizer, 3)
    for value in optimizer.state_dict()["state"][0].values():
        zero(value)
    before = param[0].item()
    optimizer.step()
    assert before - param[0].item() == pytest.approx(1)
    assert (optimizer.state[param]["step"], optimizer.metrics["step"]) == (1, 4)


def test_the_tensors_of_a_state_dict_stay_those_of_the_state():
    optimizer = to_torch(ADAM | {"moving_average": True, "accumulate": 2}, [param := weight()])
    steps(optimizer, 2)
    assert optimizer.average
    saved = optimizer.state_dict()["state"][0]
    optimizer.add_param_group({"params": [weight()]})
    optimizer.reset("0")
    steps(optimizer, 4)
    assert saved.keys() == optimizer.state[param].keys()
    for name, value in optimizer.state[param].items():
        assert saved[name].data_ptr() == value.data_ptr(), name
    assert (saved["step"], saved["run_counters.step"]) == (2, 3)


def test_a_load_leaves_both_state_dicts_as_they_were():
    optimizer = to_torch(ADAM, [weight()])
    optimizer.step()
    earlier = copy.deepcopy(optimizer.state_dict())
    optimizer.step()
    later = optimizer.state_dict()
    optimizer.load_state_dict(earlier)
    steps(optimizer, 2)
    for key in ("step", "run_counters.step"):
        assert (earlier["state"][0][key], later["state"][0][key]) == (1, 2)


@pytest.mark.filterwarnings("ignore:skipped an update")
def test_the_skips_in_a_row_are_saved():
    (param := weight()).grad.fill_(torch.nan)
    first, second = (to_torch(ADAM | {"max_skips": 3}, [param]) for _ in range(2))
    first.step(), first.step()
    second.load_state_dict(first.state_dict())
    with pytest.raises(NonFiniteError, match="the last 3 updates"):
        second.step()


@pytest.mark.filterwarnings("ignore:.*distributed")
@pytest.mark.parametrize("flat", [False, True])
def test_a_distributed_checkpoint_with_a_dict_of_counters_is_read_in_place(flat, tmp_path):
    options = distributed.StateDictOptions(flatten_optimizer_state_dict=flat)
    models = [nn.Linear(1, 1, bias=False) for _ in range(2)]
    first, second = (to_torch(SIGNS, model) for model in models)
    steps(first, 3)
    run = {"step": 3, "skipped": 1, "last_lr": 2.0, "grad_norm": 1.0, "step_high": 0}

    def as_in_format_3(_, saved):
        entry, (group,) = saved["state"][0], saved["param_groups"]
        saved["state"][0] = {name: entry[name] for name in ("step", "exp_avg", "exp_avg_sq")}
        saved["state"][0]["run_counters"] = group["run_counters"] = run
        group.update(optiframe="3/adam", optiframe_settings=None)

    first.register_state_dict_post_hook(as_in_format_3)
    saved = distributed.get_optimizer_state_dict(models[0], first, options=options)
    dcp.save({"optimizer": saved}, checkpoint_id=tmp_path)
    read = {"optimizer": distributed.get_optimizer_state_dict(models[1], second, options=options)}
    dcp.load(read, checkpoint_id=tmp_path)
    distributed.set_optimizer_state_dict(models[1], second, read["optimizer"], options=options)
    steps(second, 1)
    assert second.metrics == pytest.approx({"step": 4, "lr": 1, "grad_norm": 1, "skipped": 1})


def test_asking_for_a_distributed_state_dict_is_no_update():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = to_torch(ADAM | {"lr": HALVING}, model)
    assert "exp_avg" in distributed.get_optimizer_state_dict(model, optimizer)["state"]["weight"]
    steps(optimizer, 1)
    assert (model.weight.item(), optimizer.metrics["step"]) == (pytest.approx(-8), 1)


def test_a_hard_target_is_copied_although_a_host_keeps_zeroing_the_step():
    param, seen = weight(), set()
    spec = {"name": "sgd", "lr": 1, "moving_average": {"decay": 0, "every": 10}}
    optimizer = to_torch(spec, [param])
    for update in range(1, 36):
        optimizer.step()
        if update % 8 == 0:
            optimizer.state[param]["step"].zero_()
        seen |= {-x[0].item() for x in optimizer.average.values()}
    assert seen == {0, 10, 20, 30}
