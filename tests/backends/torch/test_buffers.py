"""`moving_average.buffers` on a torch module."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.optim import swa_utils

import optiframe
from optiframe import OptiframeWarning, SpecError, to_torch
from optiframe.params import Described
from optiframe_torch.describe import describe_module
from optiframe_torch.optimizer import Optimizer
from support.gpu import captured

X = torch.linspace(-2, 2, 12, dtype=torch.float64).reshape(4, 3)
pytestmark = [
    pytest.mark.usefixtures("without_llvmlite"),  # The kernels never see a buffer.
    pytest.mark.filterwarnings("ignore:skipped an update"),
]


@pytest.fixture(params=["cpu", "as_on_a_device"])
def anywhere(request):
    if request.param != "cpu":
        request.getfixturevalue(request.param)


def spec(chain=(), **average):
    return {"name": "sgd", "lr": 0.1, "moving_average": {"buffers": True, **average}, **dict(chain)}


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2)).double()


def train(model, optimizer, calls):
    for call in calls:
        x = torch.randn(8, 3, generator=torch.Generator().manual_seed(call)).double() + 1
        optimizer.zero_grad()
        (model.train()(x) - 1).square().mean().backward()
        optimizer.step()


def target(model, optimizer):
    return functional_call(model.eval(), optimizer.average, X)


def assert_same(a, b, tolerance=0):
    torch.testing.assert_close(dict(a), dict(b), rtol=0, atol=tolerance)


def running(**average):
    model = network()
    train(model, optimizer := to_torch(spec(**{"decay": 0.5} | average), model), range(3))
    return model, optimizer


def test_a_hard_target_equals_a_copy_that_is_kept_by_hand(anywhere):
    model = network()
    optimizer, kept = to_torch(spec(decay=0, every=3), model), copy.deepcopy(model).eval()
    views = optimizer.average
    for call in range(7):
        train(model, optimizer, [call])
        if call % 3 == 2:
            kept = copy.deepcopy(model).eval()
        assert_same(views, kept.state_dict())
        assert torch.equal(target(model, optimizer), kept(X))
        before = copy.deepcopy(model.state_dict())
        with optimizer.averaged():
            assert torch.equal(model(X), kept(X))
            inside = model.state_dict()
        assert_same(inside, kept.state_dict())
        with optimizer.averaged():
            model.train()(X)
        assert_same(model.state_dict(), before)


@pytest.mark.parametrize("buffers", [None, False])
def test_without_the_key_the_state_has_no_buffers(buffers):
    _, optimizer = running(buffers=buffers)
    assert not any(
        "running" in key for x in (optimizer.average, *optimizer.state.values()) for key in x
    )
    assert ("buffers" in optimizer.spec.to_dict()["moving_average"]) == (buffers is False)


@pytest.mark.parametrize("average", [{"decay": 0.75, "init": "first"}, {"equal_weight": True}])
def test_it_equals_torchs_averaged_model(average):
    model = network()
    optimizer = to_torch(spec(**average), model)
    mix = swa_utils.get_ema_avg_fn(0.75) if "decay" in average else None
    theirs = swa_utils.AveragedModel(model, avg_fn=mix, use_buffers=True)
    for call in range(5):
        train(model, optimizer, [call])
        theirs.update_parameters(model)
    expected = theirs.module.state_dict() | {"1.num_batches_tracked": torch.tensor(5)}
    assert_same(
        optimizer.average, expected, 1e-7 if mix is None else 1e-15
    )  # It counts in float32.


class Mirror(nn.Module):
    """Each call puts into the buffer what the next update, at a rate of 1, puts into the weight."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([1.0, -2.0], dtype=torch.float64))
        self.register_buffer("mirror", self.weight.detach().clone())

    def prepare(self, call):
        self.weight.grad = torch.tensor([np.sin(call), call], dtype=torch.float64)
        self.mirror = self.weight.detach() - self.weight.grad


RISING = {"schedule": "linear", "start": 0.1, "end": 0.9, "steps": 8}


@pytest.mark.parametrize("count", ["own", "shared"])
@pytest.mark.parametrize(
    "average",
    [
        {"decay": 0.5, "every": 3},
        {"decay": RISING, "start_step": 2, "every": 2, "from_start": True},
        {"decay": 0.8, "init": "zero", "debias": True, "every": 2},
        {"decay": 0.9, "dynamic_decay": True},
        {"decay": 0.5, "overwrite_every": 3},
    ],
)
def test_a_buffer_follows_every_option_as_a_weight_does(average, count, anywhere):
    model = nn.Sequential(Mirror(), Mirror())
    chain = {"lr": 1.0} | ({"count": count} if count == "shared" else {})
    optimizer = to_torch(spec(chain, **average), model)
    views = optimizer.average
    for call in range(12):
        for layer in model:
            layer.prepare(call)
        if call == 3:
            model[0].weight.grad[0] = model[0].mirror[0] = np.nan
        optimizer.step()
        for index, layer in enumerate(model):
            assert call == 3 or (layer.mirror - layer.weight).abs().max() < 1e-14
            assert (views[f"{index}.mirror"] - views[f"{index}.weight"]).abs().max() < 1e-14
        if call == 5:
            optimizer.reset("1")
            views = optimizer.average
        if call == 8:
            optimizer.hyperparams["moving_average.decay"] = 0.25
        if call == 10:
            optimizer.resync()


def test_under_accumulate_the_average_moves_with_the_updates(anywhere):
    model = network()
    optimizer = to_torch(spec({"accumulate": 2}, decay=0.5), model)
    views, expected = optimizer.average, torch.zeros(4, dtype=torch.float64)
    for call in range(5):
        train(model, optimizer, [call])
        expected = (expected + model[1].running_mean) / 2 if call % 2 else expected
        assert (views["1.running_mean"] - expected).abs().max() < 1e-15
        assert views["1.num_batches_tracked"] == (call + 1) // 2 * 2


def test_constants_keep_their_bits_and_other_dtypes_are_averaged(anywhere):
    model = Mirror()
    constant = torch.tensor([-np.inf, np.nan, -0.0, 0.1, 3e38] * 2**14)
    given = {"constant": constant, "short": constant[:5].clone(), "flag": torch.tensor(True)}
    given |= {
        "low": torch.ones(2).bfloat16(),
        "turn": torch.tensor(1j),
        "least": torch.tensor(np.inf),
    }
    for name, value in given.items():
        model.register_buffer(name, value.clone())
    model.register_buffer("cache", torch.zeros(1), persistent=False)
    optimizer = to_torch(spec(decay=0.999), model)
    for call in range(11):
        model.prepare(call)
        optimizer.step()
        model.flag, model.low, model.turn = (
            torch.tensor(False),
            2 * given["low"],
            torch.tensor(1 + 0j),
        )
        model.least.fill_(3)
    found, share = optimizer.average, 1 - 0.999**10
    assert all(
        found[x].numpy().tobytes() == given[x].numpy().tobytes() for x in ("constant", "short")
    )
    assert not found["flag"] and found["least"] == 3 and "cache" not in found
    assert torch.equal(found["low"], torch.full((2,), 1 + share).bfloat16())
    assert abs(found["turn"] - (share + (1 - share) * 1j)) < 1e-6


def test_weights_that_are_loaded_before_the_first_step_start_the_average():
    trained, _ = running()
    for reads_first in (False, True):
        model = network(1)
        optimizer = to_torch(spec(decay=0, every=9), model)
        if reads_first:
            target(model, optimizer)
        model.load_state_dict(trained.state_dict())
        assert torch.equal(target(model, optimizer), trained.eval()(X))


def test_frozen_layers_are_followed_and_those_that_opt_out_are_not():
    model = nn.Sequential(*network(), nn.BatchNorm1d(2), nn.BatchNorm1d(2)).double()
    model[1].requires_grad_(False)
    groups = [{"match": "4", "moving_average": False}, {"match": "5", "frozen": True}]
    train(model, optimizer := to_torch(spec({"groups": groups}, equal_weight=True), model), [0])
    first = copy.deepcopy(model.state_dict())
    train(model, optimizer, [1])
    assert "4.running_mean" not in optimizer.average
    for name in ("1.running_mean", "5.running_var"):
        expected = (first[name] + model.state_dict()[name]) / 2
        assert (optimizer.average[name] - expected).abs().max() < 1e-15


@pytest.mark.parametrize("how", ["reset", "average", "delete", "zero"])
def test_a_layer_restarts_with_its_buffers(how):
    model, optimizer = running()
    before = optimizer.average["1.running_var"].clone()
    optimizer.reset("0")
    optimizer.reset("1", parts=["slots"])
    assert torch.equal(optimizer.average["1.running_var"], before)
    if how == "average":
        optimizer.reset("1", parts=["average"])
    elif how == "reset":
        optimizer.reset("1")
        model[1].reset_parameters()
    elif how == "delete":
        del optimizer.state[model[1].weight]
    else:
        for value in optimizer.state[model[1].weight].values():
            value.zero_()
    assert torch.equal(optimizer.average["1.running_var"], model[1].running_var)


def test_a_line_search_moves_the_average_once():
    model = network()
    optimizer = optiframe.Optimizer(spec({"line_search": True}, decay=0.5), model)
    assert not optimizer.average["1.running_mean"].any()
    optimizer.minimize(lambda model: model(X).square().mean())
    assert torch.equal(optimizer.average["1.running_mean"], model[1].running_mean / 2)


def test_a_layer_that_joins_later_is_followed():
    model, optimizer = running(decay=0, every=5)
    model.append(nn.BatchNorm1d(2, affine=False).double())
    train(model, optimizer, [3, 4])
    kept = copy.deepcopy(model.state_dict())
    train(model, optimizer, [5])
    assert_same(optimizer.average, kept)


@pytest.mark.parametrize("average", [{"decay": RISING}, {"start_step": 2, "overwrite_every": 3}])
def test_a_captured_step_waits_for_nothing_and_replays_as_it_runs(average, as_on_a_device):
    results = []
    for is_captured in (False, True):
        model = Mirror()
        model.prepare(1)
        optimizer = to_torch(spec(every=2, **average), model)

        def step(model=model, optimizer=optimizer):
            model.mirror.add_(1)
            optimizer.step()

        step()
        replay = captured(step) if is_captured else step() or step
        for call in range(5):
            optimizer.hyperparams["moving_average.decay"] = 0.5 + 0.1 * (call > 2)
            replay()
        results.append(optimizer.average | {"live": model.mirror})
    assert_same(*results, 1e-15)
    optimizer.reset()
    with pytest.raises(RuntimeError, match="cannot be captured"):
        captured(step)


def through_a_file(saved):
    torch.save(saved, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("how", ["dict", "inside", "renamed", "pickle", "deepcopy", "portable"])
def test_the_averages_are_state(how, tmp_path):
    model, optimizer = running()
    twin = nn.Sequential(network(1)) if how == "renamed" else network(1)
    loaded = to_torch(optimizer.spec, twin)
    views = loaded.average
    if how == "portable":
        optiframe.checkpoint.save(tmp_path / "run", optimizer, model, params=True)
        optiframe.checkpoint.load(tmp_path / "run", loaded, twin)
    elif how in ("pickle", "deepcopy"):
        both = model, optimizer
        twin, loaded = (
            copy.deepcopy(both) if how == "deepcopy" else pickle.loads(pickle.dumps(both))
        )
        views = loaded.average
    else:
        with optimizer.averaged() if how == "inside" else torch.no_grad():
            weights, state = through_a_file((model.state_dict(), optimizer.state_dict()))
        loaded.load_state_dict(state)
        (twin[0] if how == "renamed" else twin).load_state_dict(weights)
        loaded.train()
    train(model, optimizer, [3])
    train(twin, loaded, [3])
    assert_same(
        {name.removeprefix("0." * (how == "renamed")): x for name, x in views.items()},
        optimizer.average,
    )


@pytest.mark.parametrize("portable", [False, True])
def test_a_state_may_lack_the_averages_or_have_them_in_vain(portable):
    def load(state, model, spec):
        optimizer = optiframe.Optimizer(spec, model)
        with pytest.warns(OptiframeWarning, match="another spec"):
            (optimizer if portable else optimizer.native).load_state_dict(state)
        return optimizer

    model, optimizer = network(), None
    optimizer = optiframe.Optimizer(spec(buffers=None), model)
    train(model, optimizer.native, range(2))
    optimizer = load((optimizer if portable else optimizer.native).state_dict(), model, spec())
    before = model[1].running_mean.clone()
    train(model, optimizer.native, [2])
    expected = 0.99 * before + 0.01 * model[1].running_mean
    assert (optimizer.average["1.running_mean"] - expected).abs().max() < 1e-15
    off = load(
        (optimizer if portable else optimizer.native).state_dict(), model, spec(buffers=None)
    )
    assert not any("running" in key for entry in off.native.state.values() for key in entry)


def test_a_description_says_whose_buffers_go_with_it():
    model = nn.ModuleDict({"actor": network(), "critic": network(1)})
    infos = {p: info for p, info in describe_module(model).items() if "critic" in info.name}
    described = Described([*infos], [*infos.values()])
    with pytest.raises(SpecError, match="cannot see the buffers"):
        Optimizer(described, spec=spec())
    part = nn.ModuleDict({"critic": model["critic"]})
    optimizer = Optimizer(described._replace(buffers=part), spec=spec(decay=0))
    train(model["critic"], optimizer, range(2))
    assert_same(optimizer.average, part.state_dict())


def test_what_cannot_be_honoured_is_refused():
    model = network()
    for params in (list(model.parameters()), dict(model.named_parameters())):
        for make in (to_torch, optiframe.Optimizer):
            with pytest.raises(SpecError, match=r"moving_average\.buffers: .* Pass the whole"):
                make(spec(), params)
    with pytest.raises(SpecError, match="constant buffers would shrink"):
        to_torch(spec(init="zero"), model)
    model.register_buffer("links", torch.eye(2).to_sparse())
    with pytest.raises(SpecError, match=r"links .* persistent=False"):
        to_torch(spec(), model)
