"""A step in a CUDA graph is the eager step, or is refused while it is being captured."""

import copy
import weakref

import pytest
import torch
from torch import nn

import optiframe
from optiframe import to_torch
from optiframe.rules import RULES
from support import DEVICE, ROOT, pages
from support.gpu import captured, graphs
from support.problem import full_chain

pytestmark = pytest.mark.usefixtures("either_path")

WARM_UP = {
    "name": "adamw",
    "lr": {"schedule": "cosine", "peak": 0.1, "warmup_steps": 5, "steps": 20},
}


class Run:
    """Its gradients depend on the weights, and are written in place."""

    def __init__(self, spec, dtype=torch.float64):
        values = torch.arange(24.0, device=DEVICE).sin().to(dtype)
        parts = values[:20].view(4, 5), values[20:23], values[23]
        self.params = [nn.Parameter(x.clone()) for x in parts]
        for param in self.params:
            param.grad = torch.zeros_like(param)
        self.optimizer, self.scale = to_torch(spec, self.params), torch.ones((), device=DEVICE)
        for _ in range(self.optimizer.spec.accumulate):
            self.step()

    def step(self):
        for param in self.params:
            param.grad.copy_((3 * param.detach()).cos() * self.scale)
        self.optimizer.step()

    def result(self):
        state = self.optimizer.state_dict()["state"]
        return self.params, state, self.optimizer.metrics


def assert_replays_as_it_runs(make_spec, between=None, steps=9, compared=Run.result, **options):
    eager, graphed = (Run(make_spec(), **options) for _ in range(2))
    eager.step()
    for run, step in ((eager, eager.step), (graphed, captured(graphed.step))):
        for number in range(steps):
            if between:
                between(run, number)
            step()
    torch.testing.assert_close(compared(graphed), compared(eager))
    return graphed.optimizer.metrics


@pytest.mark.parametrize("name", ["adamw", "nadam", "radam", "lamb", "muon", "adafactor"])
def test_the_whole_chain(name):
    metrics = assert_replays_as_it_runs(lambda: full_chain(RULES[name]))
    assert metrics["step"] == 6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_warm_up_goes_on(dtype):
    spec = WARM_UP | {"cautious": dtype == torch.float32}  # It keeps torch's fused kernel out.
    metrics = assert_replays_as_it_runs(lambda: spec, steps=4, dtype=dtype)
    assert (metrics["step"], metrics["lr"]) == (6, pytest.approx(0.1))


def test_a_graph_takes_over_from_torchs_fused_kernel():
    """The two round differently, which shows in the gradients' norm, since that is a float64."""

    def all_but_the_norm(run):
        params, state, metrics = run.result()
        parts = [*state.values(), metrics]
        return params, [{n: x for n, x in part.items() if "grad_norm" not in n} for part in parts]

    options = {"steps": 4, "compared": all_but_the_norm, "dtype": torch.float32}
    metrics = assert_replays_as_it_runs(lambda: WARM_UP, **options)
    assert (metrics["step"], metrics["lr"]) == (6, pytest.approx(0.1))


def test_a_replay_skips_a_bad_gradient():
    def poison(run, number):
        run.scale.fill_(torch.nan if number == 2 else 1)

    assert assert_replays_as_it_runs(lambda: WARM_UP, poison, 4)["skipped"] == 1


def write_settings(run, number):
    run.optimizer.hyperparams.update(lr=0.01 * (number + 1), betas=(0.1 * number, 0.9), clip_norm=1)


def reset_one(run, number):
    run.optimizer.reset("1")


def advance(run, number):
    run.optimizer.advance(timesteps=3)


def load_an_earlier_state(run, number):
    if number == 0:
        run.saved = copy.deepcopy(run.optimizer.state_dict())
        run.optimizer.hyperparams["eps"] = 0.5
    if number == 2:
        run.optimizer.load_state_dict(run.saved)


def step_eagerly(run, number):
    run.step()


def evaluate_the_average(run, number):
    with run.optimizer.averaged():
        assert run.params[0].isfinite().all()


@pytest.mark.parametrize(
    "between",
    [write_settings, reset_one, advance, load_an_earlier_state, step_eagerly, evaluate_the_average],
)
@pytest.mark.filterwarnings("ignore:the learning rate is scheduled twice")
def test_a_replay_sees_what_was_done_between(between):
    rate = {"schedule": "linear", "start": 0.1, "end": 0.01, "steps": 20, "unit": "timesteps"}
    spec = {"name": "adamw", "lr": rate, "clip_norm": 2, "moving_average": {"decay": 0.5}}
    assert_replays_as_it_runs(lambda: spec, between, 4)


@pytest.mark.parametrize("on_nonfinite", ["skip", "ignore"])
def test_a_replay_notices_replaced_weights(on_nonfinite):
    spec = {"name": "sgd", "lr": 0.01, "lookahead": {"period": 3}, "on_nonfinite": on_nonfinite}
    replay = captured((run := Run(spec)).step)
    run.params[0].data.fill_(10)
    replay()
    assert (run.params[0] - 10).abs().max() <= 0.005


def test_a_scheduler_on_a_tensor_rate():
    def schedule(run, number):
        run.optimizer.param_groups[0]["lr"].mul_(0.5)

    def spec():
        return {"name": "adam", "lr": torch.tensor(0.125, device=DEVICE)}

    assert assert_replays_as_it_runs(spec, schedule, 3)["lr"] == 2**-6


def test_a_tensor_rate_outlasts_a_load():
    def load_and_write(run, number):
        if number == 0:
            run.saved = copy.deepcopy(run.optimizer.state_dict())
        if number == 2:
            run.optimizer.load_state_dict(run.saved)
        else:
            run.optimizer.hyperparams["lr"] = 0.01 * (number + 1)

    def spec():
        return {"name": "sgd", "lr": torch.tensor(1.0, device=DEVICE)}

    assert assert_replays_as_it_runs(spec, load_and_write, 4)["lr"] == pytest.approx(0.04)


@pytest.mark.filterwarnings("error::optiframe.OptiframeWarning")
def test_a_loaded_tensor_rate_reaches_a_graph_that_read_a_number():
    run, other = Run("sgd"), Run("sgd")
    other.optimizer.param_groups[0]["lr"] = torch.tensor(0.5, device=DEVICE)
    replay = captured(run.step)
    run.optimizer.load_state_dict(other.optimizer.state_dict())
    replay()
    assert run.optimizer.metrics["lr"] == 0.5


def test_what_a_graph_writes_to_outlasts_a_new_route(either_path):
    run = Run("adam")
    captured(run.step)
    executor = run.optimizer.storage._device_executor
    results = [weakref.ref(executor.whole_step.skipped)] if either_path == "kernels" else []
    run.params[0].grad = torch.zeros(5, 4, dtype=torch.float64, device=DEVICE).T
    results.append(weakref.ref(executor.route))
    run.step()
    assert all(result() is not None for result in results)


def test_a_group_that_is_added_later_is_reported():
    run = Run("adam")
    captured(run.step)
    with pytest.warns(optiframe.OptiframeWarning, match="capture the step again"):
        run.optimizer.add_param_group({"params": [nn.Parameter(torch.ones(2, device=DEVICE))]})


def test_the_manuals_example():
    ((*_, code),), scope = pages.blocks(ROOT / "docs" / "gpu.md", "gpu"), {}
    with graphs():
        exec(code.replace('"cuda"', repr(DEVICE)), scope)
    assert scope["optimizer"].metrics["step"] == (3 if DEVICE == "cuda" else 4)


def add_a_scheduler(run):
    torch.optim.lr_scheduler.StepLR(run.optimizer, 1)


def cycle_the_momentum(run):
    run.optimizer.param_groups[0]["lr"] = torch.tensor(0.1, device=DEVICE)
    torch.optim.lr_scheduler.OneCycleLR(run.optimizer, 0.1, 10)
    run.step()


@pytest.mark.parametrize(
    ("spec", "change", "message"),
    [
        ({"name": "adam", "on_nonfinite": "raise"}, None, "on_nonfinite: raise"),
        ({"name": "adam", "lr": lambda step: 0.1}, None, "a Python function"),
        ("soap", None, "decomposes matrices"),
        ("adam", add_a_scheduler, "a rate that a scheduler writes"),
        ("adam", cycle_the_momentum, "a momentum that a scheduler writes"),
        (
            "adam",
            lambda run: run.optimizer.param_groups[0].update(eps=1.0),
            "settings have changed",
        ),
        ("adam", lambda run: run.optimizer.state.clear(), "the first step"),
    ],
)
def test_what_cannot_be_captured_raises(spec, change, message):
    run = Run(spec)
    if change:
        change(run)
    with pytest.raises(RuntimeError, match=f"{message}.* cannot be captured in a CUDA graph"):
        captured(run.step)


def test_a_logged_momentum_keeps_its_value():
    momentum = {"schedule": "linear", "start": 0.5, "end": 0.9, "steps": 4}
    run, logged = Run({"name": "sgd", "momentum": momentum}), []
    for _ in range(3):
        logged.append(run.optimizer.param_groups[0]["momentum"])
        run.step()
    assert [*map(float, logged)] == pytest.approx([0.6, 0.7, 0.8])
