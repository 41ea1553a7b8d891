"""A verdict covers the whole run: sides that part late are told from sides that agree."""

import contextlib
import itertools
import json
import math

import jax.numpy as jnp
import keras
import optax
import pytest
import torch
from torch.optim import lr_scheduler

import optiframe
from optiframe import OptiframeWarning
from optiframe.cli import main
from optiframe.compare import causes, following, horizon, search

SGD = {"name": "sgd", "lr": 0.1}
ADAMW = {"name": "adamw", "weight_decay": 0.1}
TINY = {"kernel": jnp.zeros((3, 4)), "bias": jnp.zeros(4)}
long = pytest.mark.long


def compare(a, b, params=TINY, **options):
    return optiframe.compare(a, b, params, **{"quiet": True} | options)


@pytest.fixture
def short(monkeypatch):
    """Each of 200 steps is made, not of 10,000, so what comes later is reached by skipping."""
    for module in (horizon, following, causes):
        monkeypatch.setattr(module, "LEAST", 200)


def piecewise(*boundaries, unit="updates"):
    values = [0.1**n for n in range(1, len(boundaries) + 2)]
    return {"schedule": "piecewise", "boundaries": boundaries, "values": values, "unit": unit}


def scheduled(make, name="SGD", **keywords):
    return lambda params: make(getattr(torch.optim, name)(params, **{"lr": 0.1} | keywords))


@pytest.mark.parametrize(
    ("a", "b", "step", "cause"),
    [
        ({"lr": piecewise(50_000)}, {"lr": piecewise(60_000)}, 50_001, "lr"),
        ({"lr": piecewise(10, 3 * 10**9)}, {"lr": piecewise(10)}, 3 * 10**9 + 1, "lr"),
        ({"lr": piecewise(100), "accumulate": 4}, {"accumulate": 4}, 404, "lr"),
        ({"momentum": piecewise(7000)}, {"momentum": 0.1}, 7001, "momentum"),
        (ADAMW | {"weight_decay": {"value": piecewise(900)}}, ADAMW, 901, "weight_decay"),
        ({"groups": [{"match": "bias", "lr": piecewise(777)}]}, {}, 778, "groups"),
        ({"lookahead": {"period": 5000}}, {}, 5000, "lookahead"),
        ({"name": "asgd", "t0": 1e4}, {"name": "asgd", "t0": 2e4}, None, "t0"),
    ],
)
def test_specs_that_part_late(a, b, step, cause):
    report = compare(SGD | a, SGD | b)
    assert (report.passed, report.causes) == (False, [cause])
    assert report.first_step == step or (step is None and 10_000 < report.first_step < 10_005)


def test_a_rate_that_is_off_for_one_step():
    blip = {"schedule": "piecewise", "boundaries": [123_456, 123_457], "values": [0.1, 0.2, 0.1]}
    assert compare(SGD, SGD | {"lr": blip}).first_step == 123_457


@pytest.mark.parametrize(
    ("a", "b", "cause"),
    [
        ({"decay": 0.999}, {"decay": 0.9999}, "moving_average.decay"),
        ({"decay": 0.9}, None, "moving_average"),
        pytest.param(
            {"decay": 0, "every": 8000},
            {"decay": 0, "every": 10_000},
            "moving_average.every",
            marks=long,
        ),
    ],
)
def test_averages_that_differ(a, b, cause):
    report = compare(SGD | {"moving_average": a}, SGD | {"moving_average": b})
    assert (report.is_in_average, report.causes) == (True, [cause])
    assert report.place.startswith("Their averages part")


def test_an_average_that_one_side_cannot_show_is_said():
    with pytest.warns(OptiframeWarning, match="only the weights are compared: a keeps"):
        assert compare(SGD | {"moving_average": True}, optax.sgd(0.1), horizon=20)


def test_epochs_are_not_taken_for_updates():
    epochs, updates = (SGD | {"lr": piecewise(300, unit=x)} for x in ("epochs", "updates"))
    assert compare(epochs, updates).causes == ["lr"]
    assert not compare(epochs, SGD | {"lr": piecewise(400, unit="epochs")})


def test_one_schedule_in_two_wordings_agrees_in_every_step():
    in_turn = {"schedule": "sequence", "boundaries": [70_000], "of": [0.1, 0.1**2]}
    report = compare(SGD | {"lr": piecewise(70_000)}, SGD | {"lr": in_turn})
    assert report.horizon == math.inf and "They agree in every step" in str(report)


def test_a_horizon_leaves_the_rest_out():
    a, b = (SGD | {"lr": piecewise(n)} for n in (500, 600))
    assert "a horizon of 500 leaves the rest out" in str(compare(a, b))
    report = compare(a, b, horizon=500)
    assert report.passed and report.horizon == 500 and "agree over 500 steps" in str(report)
    assert compare(a, b, horizon=501).first_step == 501


def test_limits_and_epsilons_that_only_other_gradients_show():
    assert compare(SGD | {"clip_norm": 1e4}, SGD).causes == ["clip_norm"]
    assert compare({"name": "adam", "eps": 1e-15}, {"name": "adam", "eps": 1e-16}).causes == ["eps"]


def test_an_option_that_the_built_in_network_cannot_show():
    a, b = ({"name": "adafactor", "min_factored_size": n} for n in (128, 256))
    with pytest.raises(ValueError, match=r"differ in min_factored_size.*Pass your model"):
        compare(a, b, None)


def annealed(optimizer):
    return lr_scheduler.LambdaLR(optimizer, lambda n: 1 - n // 320 / 488)


def test_a_port_that_forgot_to_anneal():
    report = compare(scheduled(annealed, "Adam"), optax.adam(0.1))
    assert (report.first_step, report.causes) == (321, ["lr"])


@pytest.mark.parametrize("steps", [50, pytest.param(1100, marks=long)])
def test_factors_that_are_written_as_rates(steps):
    original = scheduled(lambda x: lr_scheduler.MultiStepLR(x, [1000, 2000], 0.1), lr=3e-4)
    port = optax.sgd(optax.piecewise_constant_schedule(3e-4, {1000: 3e-5, 2000: 3e-6}))
    report = compare(original, port, steps=steps)
    assert (report.first_step, report.causes) == (1001, ["lr"])
    assert (report.findings[0].a, report.findings[0].b) == pytest.approx((3e-5, 9e-9))


def test_a_cosine_that_falls_too_slowly_to_show_in_the_first_steps():
    cosine = {"schedule": "cosine", "peak": 0.1, "steps": 100_000}
    report = compare(SGD | {"lr": cosine}, optax.sgd(0.1))
    assert report.causes == ["lr"] and report.first_step < 300


@long
def test_a_side_that_cannot_be_read_makes_each_of_ten_thousand_steps():
    blip = optax.sgd(lambda n: jnp.where(n == 9_876, 0.2, 0.1))
    assert compare(SGD, blip).first_step == 9_877


def falling_at(library, count):
    """Adam, whose bias correction also needs its count to be moved."""
    if library == "optax":
        return optax.adam(lambda n: jnp.where(n < count, 0.1, 0.01))
    if library == "torch":
        rate = lambda n: 1 if n < count else 0.1  # noqa: E731
        return scheduled(lambda x: lr_scheduler.LambdaLR(x, rate), "Adam")

    class Falling(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return keras.ops.where(step < count, 0.1, 0.01)

    subclass = type("Mine", (keras.optimizers.Adam,), {})
    return (keras.optimizers.Adam if library == "keras" else subclass)(Falling(), epsilon=1e-8)


@long
@pytest.mark.parametrize("library", ["optax", "torch", "keras", "keras subclass"])
def test_skipping_finds_the_very_step_and_raises_no_false_alarm(library, short):
    adam = {"name": "adam", "lr": 0.1, "eps_mode": "raw" if "keras" in library else "outside"}
    report = compare(adam, falling_at(library, 54_321))
    assert (report.first_step, report.causes) == (54_322, ["lr"])
    report = compare(adam | {"lr": piecewise(54_321)}, falling_at(library, 54_321))
    assert report.passed and report.horizon > 54_321
    assert "b cannot be read in full" in str(report)


@long
def test_skipping_keeps_the_phase_of_accumulation(short):
    spec = SGD | {"lr": piecewise(5000), "accumulate": 3}
    rate = optax.piecewise_constant_schedule(0.1, {5000: 0.1})
    assert compare(spec, optax.MultiSteps(optax.sgd(rate), 3)).horizon > 15_000
    assert compare(spec, optax.MultiSteps(optax.sgd(0.1), 3)).first_step == 15_003


def counting_in_python(count):
    def make(params):
        optimizer, counter = torch.optim.SGD(params, 0.1), itertools.count()

        def set_rate(*_):
            optimizer.param_groups[0]["lr"] = 0.1 if next(counter) < count else 0.1**2

        optimizer.register_step_pre_hook(set_rate)
        return optimizer

    return make


@long
def test_a_count_that_cannot_be_moved_is_followed_to_the_end_of_the_schedule(short):
    spec = SGD | {"lr": piecewise(700)}
    assert compare(spec, counting_in_python(700)).horizon == 701
    assert compare(spec, counting_in_python(800)).first_step == 701
    with pytest.raises(ValueError, match=r"cannot skip ahead. Pass horizon=2000001"):
        compare(SGD | {"lr": piecewise(2_000_000)}, counting_in_python(2_000_000))


@long
def test_the_run_ends_where_its_schedule_does(short):
    original = scheduled(lambda x: lr_scheduler.LambdaLR(x, lambda n: 1 - n / 3000))
    report = compare(original, optax.sgd(optax.linear_schedule(0.1, 0, 3000)))
    assert report.passed and report.horizon == 3001
    one_cycle = scheduled(lambda x: lr_scheduler.OneCycleLR(x, 0.1, 500, cycle_momentum=False))
    scheduler = one_cycle([torch.zeros(1)])
    port = optiframe.to_optax(optiframe.from_native(scheduler.optimizer, scheduler))
    assert compare(one_cycle, optax.chain(port), horizon=600).horizon == 500


@long
@pytest.mark.parametrize("last", [0.1, 0])
def test_a_low_rate_is_not_the_end_of_the_run(last, short):
    drops = {3000: 0.1, 6000: 0.1, 7000: 0.1}
    a, b = (optax.piecewise_constant_schedule(0.1, x) for x in (drops, drops | {9000: last}))
    assert compare(optax.adam(a), optax.adam(b)).first_step == 9001


@long
def test_a_cosine_that_rises_again_after_it_has_reached_0(short):
    rate = lambda n: (1 + math.cos(math.pi * n / 4000)) / 2  # noqa: E731
    original = scheduled(lambda x: lr_scheduler.LambdaLR(x, rate))
    report = compare(original, optax.sgd(optax.cosine_decay_schedule(0.1, 4000)))
    assert report.passed and report.horizon == 4001


@long
def test_a_rate_that_cannot_be_read_ends_the_run_by_turning_negative(short):
    annealing = optax.adam(lambda n: 0.1 * (1 - n // 32 / 50))
    held, restarting = (
        scheduled(lambda x, rate=rate: lr_scheduler.LambdaLR(x, rate), "Adam")
        for rate in (lambda n: max(1 - n // 32 / 50, 0), lambda n: 1 - n // 32 % 51 / 50)
    )
    for report in (compare(annealing, held), compare(held, annealing)):
        assert report.passed and report.horizon == 51 * 32
    assert compare(restarting, held).first_step == 51 * 32 + 1


def test_a_port_that_fails_in_mid_run_does_not_agree():
    port = scheduled(lambda x: lr_scheduler.LambdaLR(x, lambda n: [1, 1][n // 40]))
    with pytest.raises(ValueError, match="a side fails in step 81 with IndexError"):
        compare(SGD, port)


@long
@pytest.mark.parametrize(("every", "drop"), [(64, 300), (300, 4)])
def test_sides_that_cannot_be_read_and_accumulate_over_many_steps(every, drop, short, monkeypatch):
    monkeypatch.setattr(search, "SECONDS", 0)
    rates = 0.1, optax.piecewise_constant_schedule(0.1, {drop: 0.1})
    report = compare(*(optax.MultiSteps(optax.sgd(x), every) for x in rates))
    assert report.first_step == (drop + 1) * every


def counting_in_state(library):
    """SGD that stops after 5,000 steps, with a count of an unusual type or shape."""
    if library == "optax":

        def update(grads, count, params):
            return {name: -0.1 * x * (count < 5000) for name, x in grads.items()}, count + 1

        return optax.GradientTransformation(lambda _: jnp.zeros((), jnp.uint32), update)

    class InTorch(torch.optim.SGD):
        def step(self):
            state = self.state[self.param_groups[0]["params"][0]]
            state["made"] = state.get("made", torch.zeros(1)) + 1
            if state["made"] <= 5000:
                super().step()

    class InKeras(keras.optimizers.SGD):
        def build(self, variables):
            super().build(variables)
            self.made = self.add_variable((1,), dtype="float64")

        def update_step(self, grad, variable, rate):
            goes_on = keras.ops.cast(self.made[0] < 5000 * len(TINY), grad.dtype)
            super().update_step(grad * goes_on, variable, rate)
            self.assign_add(self.made, keras.ops.ones(1, "float64"))

    return (lambda params: InTorch(params, 0.1)) if library == "torch" else InKeras(0.1)


@long
@pytest.mark.parametrize("library", ["optax", "torch", "keras"])
def test_a_count_of_an_unusual_kind_is_moved(library, short, monkeypatch):
    monkeypatch.setattr(search, "SECONDS", 0)
    assert compare(SGD, counting_in_state(library)).first_step == 5001


def by_position(params):
    """It asks for a tensor in the middle, so it cannot run without that."""
    groups = [{"params": [params[10]], "lr": 0.1}, {"params": [*params[:10], *params[11:]]}]
    return type("Mine", (torch.optim.SGD,), {})(groups, 0.1)


@long
def test_a_model_of_many_tensors_is_followed_on_a_few_and_sampled_on_all(short):
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(8)))
    assert "on the first and last tensor of each role" in " ".join(
        compare(SGD, optax.sgd(0.1), model).notes
    )
    assert compare(SGD, by_position, model)
    blip = optax.sgd(lambda n: jnp.where(n == 177, 0.2, 0.1))
    assert compare(SGD, blip, model).first_step == 178
    late = optax.sgd(optax.piecewise_constant_schedule(0.1, {150: 0.5}))
    port = optax.partition({0: optax.sgd(0.1), 1: late}, {str(i): int(i == 4) for i in range(8)})
    report = compare(SGD, port, model)
    assert report.first_step == 151 and report.first_tensor.startswith("4.")


class TorchWarming(torch.optim.SGD):
    def __init__(self, params, lr=0.1):
        super().__init__(params, lr)
        self.made = 0

    def step(self):
        self.made += 1
        self.param_groups[0]["lr"] = 0.1 * min(self.made / 3, 1)
        super().step()


class KerasWarming(keras.optimizers.SGD):
    def __init__(self, learning_rate=0.1, **keywords):
        super().__init__(learning_rate, **keywords)
        self.made = 0

    def apply(self, grads, variables=None):
        self.made += 1
        super().apply([x * min(self.made / 3, 1) for x in grads], variables)


@pytest.mark.parametrize("library", ["torch", "keras"])
def test_a_subclass_with_a_counter_of_its_own(library):
    """After three steps, a copy of it would look like plain SGD."""
    if library == "torch":
        param = torch.zeros(2, requires_grad=True)
        param.grad, optimizer = torch.ones(2), TorchWarming([param])
        step = optimizer.step
    else:
        variable, optimizer = keras.Variable([0.0, 0.0]), KerasWarming()
        step = lambda: optimizer.apply([keras.ops.ones(2)], [variable])  # noqa: E731
    assert compare(optimizer, SGD, None, horizon=4).first_step == 1
    for _ in range(3):
        step()
    with pytest.raises(ValueError, match=r"stepped.* made .*Pass a function"):
        compare(optimizer, SGD, None)


def test_a_subclass_that_keeps_its_past_in_the_rate():
    class Decaying(torch.optim.SGD):
        def step(self):
            super().step()
            self.param_groups[0]["lr"] /= 2

    optimizer = Decaying([torch.zeros(2, requires_grad=True)], 0.2)
    optimizer.step()
    with pytest.raises(ValueError, match="the first value of its lr is not known"):
        compare(optimizer, SGD, None)


def test_the_place_is_printed_before_the_search(monkeypatch, capsys, tmp_path):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(causes, "explained", interrupted)
    with pytest.raises(KeyboardInterrupt):
        compare(SGD, SGD | {"lr": piecewise(320)}, quiet=False)
    assert "They part at step 321, in " in capsys.readouterr().err
    (path := tmp_path / "port.json").write_text(json.dumps(SGD | {"lr": piecewise(320)}))
    (original := tmp_path / "original.json").write_text(json.dumps(SGD))
    with contextlib.suppress(KeyboardInterrupt):
        main(["diff", str(original), str(path)])
    assert "They part at step 321, in " in capsys.readouterr().out
    monkeypatch.undo()
    assert main(["diff", str(original), str(path)]) == 1


def test_a_file_that_exits_does_not_give_its_status_as_a_verdict(tmp_path, capsys):
    (path := tmp_path / "train.py").write_text("import sys\nport = 'adam'\nsys.exit(0)")
    assert main(["diff", "sgd", f"{path}:port"]) == 2
    assert "your code exits before there is a verdict" in capsys.readouterr().err


def test_a_rate_that_is_only_just_off_is_not_given_as_a_factor_of_1():
    a, b = ({"schedule": "linear", "peak": x, "steps": 100} for x in (0.1, 0.100002))
    assert "rates are 0.1 and 0.100002" in str(compare(SGD | {"lr": a}, SGD | {"lr": b}))


def test_the_search_ends_with_what_it_has(monkeypatch):
    monkeypatch.setattr(search, "SECONDS", 0)
    report = compare(SGD, optax.sgd(0.1, 0.5), steps=5)
    assert (report.first_step, report.causes, report.unexplained) == (2, [], 1)
    assert "the search stopped after 0 seconds" in str(report)
    assert report.replacement == "optiframe.to_optax({'name': 'sgd', 'lr': 0.1})"
