"""The public API on tensors that claim to be on a GPU. Each run must end as it does on the CPU."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import optiframe
from optiframe import checkpoint, to_torch
from support import devices
from support import transformer as dt
from support.fake_cuda import fake_cuda
from support.problem import FURTHER_STAGES, GRADIENT_RULES, draw, full_chain

GPU = torch.device("cuda:0")
X = np.random.default_rng(0).normal(size=(8, 3))
Y = np.sin(X[:, :2])
CHAIN = {"name": "adamw", "lr": 0.02, "lookahead": {"period": 2}, "moving_average": {"decay": 0.5}}

pytestmark = pytest.mark.filterwarnings("ignore:skipped an update")


@pytest.mark.parametrize(
    "mix",
    [
        lambda gpu, cpu: gpu + cpu,
        lambda gpu, cpu: (2 * gpu)[1:].dot(cpu[1:]),
        lambda gpu, cpu: cpu[0].add_(gpu[0]),
        lambda gpu, cpu: torch.stack([gpu[0], cpu[0]]),
        lambda gpu, cpu: cpu[gpu.long()],
        lambda gpu, cpu: gpu.index_select(0, cpu.long()),
        lambda gpu, cpu: torch._foreach_add_([gpu, gpu], [gpu, cpu]),
        lambda gpu, cpu: torch.vmap(lambda x: x * cpu)(gpu),
        lambda gpu, cpu: gpu * cpu.to("cuda:1"),
    ],
)
def test_the_guard_refuses_a_mix(mix):
    with fake_cuda(2), pytest.raises(RuntimeError, match="on the same device"):
        mix(torch.ones(3, device="cuda"), torch.ones(3))


def test_the_guard_allows_what_cuda_does():
    with fake_cuda():
        gpu, cpu = torch.ones(3, device="cuda"), torch.ones(3)
        results = [gpu * cpu[0], gpu[cpu.long()], gpu.copy_(cpu), cpu.to(gpu), copy.deepcopy(gpu)]
        assert all(x.device == GPU and x.is_cuda and not x.is_cpu for x in results)
        assert cpu.copy_(gpu).is_cpu and gpu.cpu().numpy().tolist() == gpu.tolist()
        for read in (torch.Tensor.numpy, np.asarray):
            with pytest.raises(TypeError, match="to numpy"):
                read(gpu)


def assert_as_on_the_cpu(run, tolerance=1e-9):
    """`run(device)` returns tensors, which must be on that device, or NumPy's arrays."""

    def results(device):
        found = list(run(device))
        assert all(x.device == device for x in found if torch.is_tensor(x))
        return [torch.as_tensor(x).detach().cpu() for x in found]

    expected = results(torch.device("cpu"))
    with fake_cuda():
        found = results(GPU)
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


def network(device, dtype=torch.float64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3, False), nn.Linear(3, 2)).to(device, dtype)


def loss(model):
    like = next(model.parameters())
    return (model(torch.tensor(X).to(like)) - torch.tensor(Y).to(like)).square().mean()


def train(model, optimizer, steps=2):
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()
    return list(model.parameters())


SPECS = {
    **{name: {"name": name} for name in GRADIENT_RULES},
    **{f"{x}-chain": full_chain(GRADIENT_RULES[x]) for x in ("lamb", "muon", "adafactor")},
    **{key: {"name": "adam", key: value} for key, value in FURTHER_STAGES.items()},
    "function": {"name": "sgd", "lr": lambda step: 0.1 / (1 + step)},
    "per-tensor": {"name": "sgd", "clip_norm": {"value": 0.1, "per_tensor": True}},
    "raise": {"name": "sgd", "on_nonfinite": "raise"},
    "ignore": {"name": "adam", "on_nonfinite": "ignore"},
}
SPECS["soap"] |= {"precondition_frequency": 1, "eps": 1e-3}


@pytest.mark.parametrize("name", SPECS)
def test_each_rule_and_stage(name):
    def run(device):
        optimizer = to_torch(SPECS[name], model := network(device))
        return [*train(model, optimizer, 3), np.array(optimizer.metrics["step"])]

    assert_as_on_the_cpu(run)


@pytest.mark.parametrize(
    ("spec", "dtype", "tolerance"), [(CHAIN, torch.bfloat16, 0), ("adamw", torch.float32, 1e-6)]
)
def test_narrower_weights(spec, dtype, tolerance):
    def run(device):
        return train(model := network(device, dtype), to_torch(spec, model))

    assert_as_on_the_cpu(run, tolerance)


@pytest.mark.parametrize("name", ["adamw", "lamb", "muon"])
@pytest.mark.filterwarnings("ignore:the role or layout")
def test_parameters_on_both_devices(name):
    start, grads = draw(2, {"a": (3, 4), "b": (3, 4), "c": (4,)})

    def run(device):
        places = {"a": "cpu", "b": device, "c": "cpu"}
        params = {n: nn.Parameter(torch.tensor(x, device=places[n])) for n, x in start.items()}
        optimizer = optiframe.Optimizer(CHAIN | {"name": name, "clip_norm": 1}, params)
        for grad in grads:
            optimizer.step(grad)
        return [x.numpy(force=True) for x in params.values()]

    assert_as_on_the_cpu(run)


@pytest.mark.parametrize("name", ["lamb", "muon", "adafactor"])
@pytest.mark.parametrize("members", [None, 3])
def test_stacks_and_members(name, members):
    start, grads = draw(3, {"w": (3, 2, 4, 5)})
    grads[1]["w"][0, 0, 0, 0] = np.nan
    stacks = {"parameters": [{"match": "w", "stacked": 1 if members else 2}]}

    def run(device):
        params = {"w": torch.tensor(start["w"], device=device)}
        optimizer = optiframe.Optimizer(CHAIN | stacks | {"name": name}, params, members=members)
        if members:
            optimizer.hyperparams["lr"] = [0.01, 0.02, 0.03]
        for grad in grads:
            optimizer.step(grad, active=members and [True, False, True])
        if members:
            optimizer.copy_member(0, 1), optimizer.reset(idx=2), optimizer.step(grads[0])
        return [params["w"], optimizer.average["w"], np.array(optimizer.metrics["skipped"])]

    assert_as_on_the_cpu(run)


def test_sparse_gradients():
    def run(device):
        table = nn.Parameter(torch.ones(5, 2, dtype=torch.float64, device=device))
        optimizer = to_torch({"name": "lazyadam", "clip_norm": 1}, [table])
        rows = torch.tensor([1, 3, 1], device=device)
        nn.functional.embedding(rows, table, sparse=True).sum().backward()
        optimizer.step()
        return [table]

    assert_as_on_the_cpu(run)


def through_a_state_dict(model, optimizer, folder):
    torch.save(optimizer.state_dict(), folder / "state.pt")
    resumed = to_torch(optimizer.spec, model)
    resumed.load_state_dict(torch.load(folder / "state.pt", map_location="cpu"))
    return resumed


def through_a_checkpoint(model, optimizer, folder):
    checkpoint.save(folder / "state", optimizer, model, params=True)
    checkpoint.load(folder / "state", resumed := to_torch(optimizer.spec, model), model)
    return resumed


def reset(model, optimizer, folder):
    optimizer.reset("0.*"), optimizer.resync()
    return optimizer


def evaluate(model, optimizer, folder):
    before = loss(model).item()
    with optimizer.averaged():
        assert loss(model).item() != before
    return optimizer


def write_settings(model, optimizer, folder):
    optimizer.hyperparams["betas"], optimizer.param_groups[0]["lr"] = (0.5, 0.6), torch.tensor(0.5)
    return optimizer


def replace_weights(model, optimizer, folder):
    model.load_state_dict({name: x.cpu() + 1 for name, x in model.state_dict().items()})
    return optimizer


@pytest.mark.parametrize(
    "between",
    [through_a_state_dict, through_a_checkpoint, reset, evaluate, write_settings, replace_weights],
)
@pytest.mark.filterwarnings("ignore:.*replaced")
def test_what_is_done_between_steps(between, tmp_path):
    def run(device):
        train(model := network(device), optimizer := to_torch(CHAIN, model))
        optimizer = between(model, optimizer, tmp_path)
        return [*train(model, optimizer), *optimizer.average.values()]

    assert_as_on_the_cpu(run)


@pytest.mark.parametrize("spec", ["lbfgs", "evolutionary", {"name": "sgd", "sam": True}])
def test_solvers(spec):
    def run(device):
        optimizer = optiframe.Optimizer(spec, model := network(device))
        optimizer.minimize(loss), optimizer.minimize(loss)
        return model.parameters()

    assert_as_on_the_cpu(run)


@pytest.mark.filterwarnings("ignore:the members start from the same")
def test_an_ensemble(tmp_path):
    def run(device):
        model = optiframe.Ensemble(lambda: network(device), n_models=2, optimizer=CHAIN, seed=0)
        model.fit(X, Y, n_epochs=2, validation_split=0.25, restore_best=True)
        model.save(tmp_path / "ensemble"), model.load(tmp_path / "ensemble")
        model.fit(X, Y, n_epochs=1, idx=1)
        return model.get_weights(), model.predict(X, averaged=True), model.diff(X[0], idx=0)

    assert_as_on_the_cpu(run)


def test_the_decision_transformer():
    def run(device):
        model = dt.model(device=device, dtype="float64", **dt.NO_DROPOUT)
        dt.fit(model, dt.data(), 2)
        return dt.weights(model).values()

    assert_as_on_the_cpu(run)


@pytest.mark.parametrize(
    ("asked", "gpus", "chosen", "expected"),
    [("cuda", 4, 0, 2), ("cuda", 1, 0, 0), ("cuda", 4, 3, 3), ("cuda:1", 4, 0, 1)],
)
def test_a_rank_of_torchrun_takes_its_own_gpu(monkeypatch, asked, gpus, chosen, expected):
    monkeypatch.setenv("LOCAL_RANK", "2")
    with fake_cuda(gpus):
        torch.cuda.set_device(chosen)
        params = dt.built(dt.data(), device=asked).optimizer.params.values()
        assert {x.device.index for x in params} == {torch.cuda.current_device()} == {expected}


@pytest.mark.long
def test_offloaded_shards(tmp_path):
    devices.launch("torch_offload", tmp_path, GROUP="gloo", RANKS="2")
