"""A state dict that is loaded under another spec, or with an interrupt."""

import copy
import inspect
import json
import sys
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from optiframe import CheckpointError, OptiframeWarning, checkpoint, to_torch
from optiframe_torch import Optimizer

pytestmark = pytest.mark.filterwarnings("error::optiframe.OptiframeWarning")


def weight():
    param = nn.Parameter(torch.ones(1, dtype=torch.float64))
    param.grad = torch.ones_like(param)
    return param


def saved_after(optimizer, steps):
    for _ in range(steps):
        optimizer.step()
    return copy.deepcopy(optimizer.state_dict())


def line(peak, steps):
    return {"schedule": "linear", "peak": peak, "steps": steps}


def test_another_spec_wins_with_one_warning(either_place):
    old = {"name": "adamw", "lr": line(1e-2, 10), "weight_decay": 0.1, "clip_norm": 1}
    new = {"lr": line(1e-4, 1000), "betas": [0.8, 0.9], "weight_decay": 0.2, "clip_norm": 2}
    first, second = to_torch(old, [weight()]), to_torch(old | new, [weight()])
    first.hyperparams.update(clip_norm=5, eps=0.5)
    with pytest.warns(OptiframeWarning, match="another spec") as caught:
        second.load_state_dict(saved_after(first, 5))
    assert len(caught) == 1 and all(key in str(caught[0].message) for key in new)
    assert "lr.peak was 0.01 and is now 0.0001; lr.steps was 10 and" in str(caught[0].message)
    second.step()
    assert second.metrics["lr"] == pytest.approx(9.95e-5)
    values = [second.hyperparams[key] for key in ("betas", "weight_decay", "clip_norm", "eps")]
    assert values == [(0.8, 0.9), 0.2, 2, 0.5]


def test_a_written_rate_is_kept_under_the_same_spec():
    first, second = (to_torch({"name": "adam", "lr": 1}, [weight()]) for _ in range(2))
    first.param_groups[0].update(lr=0.25, maximize=True)
    second.load_state_dict(saved_after(first, 1))
    assert (second.hyperparams["lr"], second.param_groups[0]["maximize"]) == (0.25, True)


def test_what_the_constructor_or_a_group_says_now_wins():
    def build(lr, **own):
        groups = [{"params": [weight()]}, {"params": [weight()], "lr": 3, **own}]
        return Optimizer(groups, lr, spec={"name": "sgdw", "momentum": 0.5})

    first, second = build(1, weight_decay=0.5), build(2, weight_decay=0.25, nesterov=True)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(first, 0.5)
    first.step(), scheduler.step()
    with pytest.warns(OptiframeWarning, match=r"\[0\].lr was 1.0 and is now 2.0.*nesterov.*decay"):
        second.load_state_dict(first.state_dict())
    keys = ("lr", "initial_lr", "weight_decay", "nesterov")
    seen = [[group[key] for key in keys] for group in second.param_groups]
    assert seen == [[2, 2, 0.01, False], [1.5, 3, 0.25, True]]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"weight_decay": {"value": 0.5, "mode": "l2"}}, {"decoupled_weight_decay": 0.5}),
        ({"decoupled_weight_decay": 0.5}, {}),
        ({}, {"decoupled_weight_decay": 0.5}),
        ({"maximize": True}, {}),
        ({"momentum": line(0.5, 4)}, {"momentum": 0.5}),
        ({"momentum": 0.5}, {"momentum": line(0.5, 4), "nesterov": True}),
    ],
)
def test_a_state_without_history_steps_as_a_new_optimizer_does(old, new):
    params = weight(), weight()
    resumed, fresh = (to_torch({"name": "sgd", "lr": 1, **new}, [param]) for param in params)
    with pytest.warns(OptiframeWarning, match="another spec"):
        resumed.load_state_dict(to_torch({"name": "sgd", "lr": 1, **old}, [weight()]).state_dict())
    saved_after(resumed, 3), saved_after(fresh, 3)
    assert params[0] == params[1]


def test_slots_of_another_meaning_are_refused():
    spec = {"name": "sgd", "momentum": 0.5}
    saved = saved_after(to_torch(spec | {"lr_in_momentum": True}, [weight()]), 1)
    with pytest.raises(CheckpointError, match="another meaning"):
        to_torch(spec, [weight()]).load_state_dict(saved)


def test_a_state_dict_without_its_spec_says_what_it_cannot_tell():
    saved = saved_after(to_torch({"name": "adam", "lr": 1}, [weight()]), 1)
    (group,) = saved["param_groups"]
    data = json.loads(group["optiframe_settings"])
    del data["spec"], data["flags"]
    group.update(optiframe="3/adam", optiframe_settings=json.dumps(data))
    optimizer = to_torch({"name": "adam", "lr": 0.5}, [weight()])
    with pytest.warns(OptiframeWarning, match=r"lr goes on at 1.0, not 0.5.*hyperparams.clear"):
        optimizer.load_state_dict(saved)
    optimizer.hyperparams.clear()
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_what_the_spec_states_wins_over_a_stock_state_dict():
    saved = saved_after(torch.optim.AdamW([weight()], weight_decay=0.5), 1)
    optimizer = to_torch({"name": "adamw", "weight_decay": 0.25}, [weight()])
    with pytest.warns(OptiframeWarning, match="weight_decay was 0.5 and is now 0.25"):
        optimizer.load_state_dict(saved)
    assert optimizer.hyperparams["weight_decay"] == 0.25


def test_a_hosts_rate_says_that_it_replaces_one_that_the_spec_states():
    with pytest.warns(OptiframeWarning, match="lr=0.0003 replaces the spec's 1e-05") as caught:
        optimizer = Optimizer([weight()], 3e-4, spec={"name": "adam", "lr": 1e-5})
    optimizer.step()
    assert (len(caught), optimizer.metrics["lr"]) == (1, 3e-4)
    Optimizer([weight()], 3e-4, spec="adam")
    Optimizer([weight()], 3e-4, spec=to_torch("adam", [weight()]).spec.to_dict())
    Optimizer([weight()], 3e-4, spec={"name": "adam", "lr": 3e-4})


def interrupted(action, at):
    """Raise KeyboardInterrupt in its `at`-th call of a Python function. False if it has fewer."""

    def trace(frame, event, argument):
        if frame.f_code.co_flags & inspect.CO_GENERATOR:  # Closing one swallows what is raised.
            return
        calls.append(event)
        if len(calls) == at:
            raise KeyboardInterrupt

    calls, before = [], sys.gettrace()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        sys.settrace(trace)
        try:
            action()
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(before)
    return len(calls) >= at


def test_a_load_is_all_or_nothing():
    def view(optimizer):
        entry = optimizer.state_dict()["state"][0]
        numbers = (entry["step"].item(), entry["average"].item(), optimizer.metrics["step"])
        return (*numbers, optimizer.hyperparams["clip_norm"], optimizer.hyperparams["lr"])

    spec = {"name": "sgd", "lr": 1, "clip_norm": 9, "moving_average": {"decay": 0.5}}
    source = to_torch(spec, [weight()])
    source.hyperparams.update(lr=2, clip_norm=5)
    saved, at, seen = saved_after(source, 3), 1, set()
    while True:
        optimizer = to_torch(spec, [weight()])
        optimizer.step()
        before = view(optimizer)
        if not interrupted(lambda: optimizer.load_state_dict(saved), at):  # noqa: B023
            break
        seen.add(view(optimizer))
        at += 1 + at // 8
    assert seen == {before, view(source)}


@pytest.mark.parametrize("method", ["eval", "train"])
def test_an_interrupt_in_eval_or_train_loses_no_weights(method):
    optimizer = to_torch({"name": "schedule_free_sgd", "lr": 1, "momentum": 0.5}, [w := weight()])
    saved_after(optimizer, 3)
    at = 1
    while True:
        if method == "train":
            optimizer.eval()
        if not interrupted(getattr(optimizer, method), at):
            break
        optimizer.train()
        assert w.item() == -1.5
        at += 1 + at // 16


SGD = {"name": "sgd"}
SCHEDULERS = {
    "lambda": lambda x, _: lr_scheduler.LambdaLR(x, lambda n: 0.5**n),
    "steps": lambda x, _: lr_scheduler.MultiStepLR(x, [2, 6], 0.5),
    "cosine": lambda x, _: lr_scheduler.CosineAnnealingLR(x, 10),
    "floor": lambda x, _: lr_scheduler.CosineAnnealingLR(x, 10, eta_min=5e-4),
    "restarts": lambda x, _: lr_scheduler.CosineAnnealingWarmRestarts(x, 7, eta_min=5e-4),
    "cyclic": lambda x, rates: lr_scheduler.CyclicLR(
        x, rates, [3 * rate for rate in rates], 3, cycle_momentum=False
    ),
    "one cycle": lambda x, rates: lr_scheduler.OneCycleLR(x, rates, 20, cycle_momentum=False),
}
BOTH_WAYS = pytest.mark.parametrize("is_portable", [False, True], ids=["state dict", "portable"])


class Run:
    """An optimizer with a scheduler. A second group has a rate of its own."""

    def __init__(self, name, rate, *own_rates, make=None):
        self.model = nn.ParameterList(weight() for _ in range(1 + len(own_rates)))
        groups = [{"params": [self.model[0]]}]
        groups += [{"params": [self.model[1]], "lr": each} for each in own_rates]
        self.optimizer = make(groups, rate) if make else to_torch(SGD | {"lr": rate}, groups)
        self.scheduler = SCHEDULERS[name](self.optimizer, [float(rate), *own_rates])

    def rates(self, count):
        found = []
        for _ in range(count):
            self.optimizer.step()
            found.append([float(group["lr"]) for group in self.optimizer.param_groups])
            self.scheduler.step()
        return found

    def load(self, other, path):
        if path:
            checkpoint.save(path, other.optimizer, other.model)
            checkpoint.load(path, self.optimizer, self.model)
        else:
            self.optimizer.load_state_dict(copy.deepcopy(other.optimizer.state_dict()))
        self.scheduler.load_state_dict(copy.deepcopy(other.scheduler.state_dict()))


def with_constructor(groups, rate):
    return Optimizer(groups, rate, spec=SGD)


def with_a_tensor(groups, rate):
    return to_torch(SGD | {"lr": torch.tensor(rate)}, groups)


@BOTH_WAYS
@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize(
    ("then", "now", "make"),
    [
        pytest.param([1e-2], [1e-3], None, id="the spec's"),
        pytest.param([1e-2, 0.5], [1e-3, 0.5], None, id="beside a group's"),
        pytest.param([1e-2, 0.5], [1e-2, 0.05], None, id="a group's"),
        pytest.param([1e-2], [1e-3], with_constructor, id="the constructor's"),
        pytest.param([1e-2], [1e-3], with_a_tensor, id="a tensor"),
    ],
)
def test_a_scheduler_goes_on_in_the_same_place_under_a_new_rate(
    name, then, now, make, is_portable, tmp_path
):
    old, new, again = (Run(name, *rates, make=make) for rates in (then, now, now))
    old.rates(5)
    with pytest.warns(OptiframeWarning, match=r"lr was 0\.\d+ and is now 0\.0") as caught:
        new.load(old, is_portable and tmp_path / "run")
    assert len(caught) == 1
    expected = Run(name, *now, make=torch.optim.SGD).rates(9)[5:]
    tolerance = 1e-6 if make is with_a_tensor else 1e-12
    if len(now) > 1:  # A run that is saved again before its first step.
        again.load(new, is_portable and tmp_path / "run")
        np.testing.assert_allclose(again.rates(4), expected, rtol=tolerance)
    np.testing.assert_allclose(new.rates(4), expected, rtol=tolerance)


@BOTH_WAYS
def test_the_first_step_applies_a_rate_that_was_put_back_above_its_floor(is_portable, tmp_path):
    old, new = Run("floor", 1e-2), Run("floor", 1e-3)
    old.rates(5)
    with pytest.warns(OptiframeWarning, match="another spec"):
        new.load(old, is_portable and tmp_path / "run")
    new.rates(1)
    assert 1 - new.model[0].item() == pytest.approx((1e-3 + 5e-4) / 2)


@pytest.mark.parametrize("scheduled", [[0], [1], [0, 1]])
def test_a_stock_state_dicts_rate_wins_with_a_warning_under_a_scheduler_too(scheduled):
    both = torch.optim.SGD([weight()], 0.01), to_torch(SGD | {"lr": 0.002}, [weight()])
    for number in scheduled:
        lr_scheduler.StepLR(both[number], 2)
    with pytest.warns(OptiframeWarning, match="lr is now 0.01, not 0.002"):
        both[1].load_state_dict(saved_after(both[0], 1))


def test_a_stock_optimizer_that_has_loaded_our_state_can_be_adopted():
    model = nn.ParameterList([weight()])
    (stock := torch.optim.Adam(model)).load_state_dict(saved_after(to_torch("adam", model), 3))
    optimizer = to_torch({"name": "adam", "moving_average": True}, model)
    checkpoint.adopt(stock, optimizer, model)
    assert optimizer.metrics["step"] == 3
    assert optimizer.state[model[0]]["exp_avg"].item() == pytest.approx(1 - 0.9**3)


def test_earlier_state_opens_where_a_pattern_now_freezes_what_it_missed():
    model = nn.Linear(1, 1)
    model(torch.ones(1)).backward()
    (first := to_torch("adam", model)).step()
    saved = copy.deepcopy(first.state_dict())
    saved["param_groups"][0].update(optiframe="3/adam", optiframe_settings=None)
    second = to_torch({"name": "adam", "groups": [{"match": "weight", "frozen": True}]}, model)
    with pytest.warns(OptiframeWarning, match="weight was trained and is now frozen"):
        second.load_state_dict(saved)
    second.step()
    assert (second.metrics["step"], second.state[model.bias]["step"]) == (2, 2)
