"""Each fix changes b, and closes the gap when it is pasted into the real library."""

import re

import jax
import keras
import optax
import pytest
import torch
from torch.optim import lr_scheduler

import optiframe

LIBRARIES = {"jax": jax, "keras": keras, "optax": optax, "optiframe": optiframe, "torch": torch}
SGD = {"name": "sgd", "lr": 0.1}
SPARING = {"name": "adamw", "lr": 1e-3, "weight_decay": {"value": 0.1, "exclude": ["bias", "norm"]}}


def compare(a, b, params=None, **options):
    return optiframe.compare(a, b, params, **{"steps": 8, "horizon": 40, "quiet": True} | options)


def pasted(code, **names):
    return eval(code, LIBRARIES | names)


def keywords_of(report):
    assert all(x.fix.startswith("in b, pass ") and x.is_pasteable for x in report.findings)
    return pasted(f"dict({', '.join(x.fix.removeprefix('in b, pass ') for x in report.findings)})")


def annealed(params):
    optimizer = torch.optim.Adam(params, 2.5e-4, eps=1e-5)
    return lr_scheduler.LambdaLR(optimizer, lambda n: 1 - n // 4 / 8)


def test_the_epsilon_of_ppo():
    rate = lambda n: 2.5e-4 * (1 - n // 4 / 8)  # noqa: E731
    report = compare(annealed, optax.adam(rate))
    assert [x.fix for x in report.findings] == ["in b, pass eps=1e-05"]
    assert "in a, " not in report.findings[0].fix
    assert compare(annealed, optax.adam(rate, **keywords_of(report)))
    assert compare(annealed, pasted(report.replacement))


def with_scheduler(make):
    return lambda params: make(torch.optim.SGD(params, 0.1))


@pytest.mark.long
@pytest.mark.parametrize(
    "scheduler",
    [
        lambda x: lr_scheduler.LambdaLR(x, lambda n: 1 - n // 4 / 8),
        lambda x: lr_scheduler.LambdaLR(x, lambda n: min((n + 1) / 5, 1)),
        lambda x: lr_scheduler.MultiStepLR(x, [10, 20], 0.1),
        lambda x: lr_scheduler.CosineAnnealingLR(x, 15),
        lambda x: lr_scheduler.CosineAnnealingWarmRestarts(x, 12),
        lambda x: lr_scheduler.StepLR(x, 7, 0.5),
    ],
    ids=["stairs", "warm-up", "milestones", "cosine", "restarts", "step"],
)
def test_a_torch_scheduler_for_optax(scheduler):
    original = with_scheduler(scheduler)
    assert compare(original, optax.sgd(**keywords_of(compare(original, optax.sgd(0.1)))))


@pytest.mark.parametrize(
    "rate",
    [
        {"schedule": "cosine", "peak": 0.1, "steps": 50},
        {"schedule": "piecewise", "boundaries": [10, 20], "values": [0.1, 0.01, 0.001]},
    ],
    ids=["cosine", "piecewise"],
)
@pytest.mark.long
def test_a_schedule_for_keras_and_for_torch(rate):
    spec = SGD | {"lr": rate}
    assert compare(
        spec, keras.optimizers.SGD(**keywords_of(compare(spec, keras.optimizers.SGD(0.1))))
    )
    (finding,) = compare(spec, lambda params: torch.optim.SGD(params, 0.1)).findings
    code = re.fullmatch(r"in b, step (.*) after each update, as its only scheduler", finding.fix)[1]
    assert compare(spec, with_scheduler(lambda x: pasted(code, optimizer=x)))


@pytest.mark.long
@pytest.mark.parametrize(
    "rate",
    [
        lambda n: 0.1 * (1 - n // 320 / 488),
        optax.piecewise_constant_schedule(0.1, {300: 0.1, 6000: 0.5}),
    ],
    ids=["stairs", "levels"],
)
def test_the_schedule_of_an_original_that_cannot_be_read_is_measured(rate):
    report = compare(optax.sgd(rate), lambda params: torch.optim.SGD(params, 0.1), horizon=None)
    code = re.search(r"step (torch.*) after each update", report.findings[0].fix)[1]
    scheduler = pasted(code, optimizer=torch.optim.SGD([torch.zeros(1)], 0.1))
    for n in (0, 299, 300, 319, 320, 5999, 6000, 156_000):
        assert 0.1 * scheduler.lr_lambdas[0](n) == pytest.approx(float(rate(n)), rel=1e-6)


def test_a_mask_for_optax():
    (finding,) = compare(SPARING, optax.adamw(1e-3, weight_decay=0.1)).findings
    assert compare(SPARING, pasted(f"optax.adamw(1e-3, weight_decay=0.1, {finding.code})"))


def test_a_mask_for_torch():
    report = compare(SPARING, lambda params: torch.optim.AdamW(params, weight_decay=0.1))
    code = f"lambda params: torch.optim.AdamW({report.findings[0].code}, weight_decay=0.1)"
    assert compare(SPARING, pasted(code))
    assert report.findings[0].code in str(report) and "In place of b" not in str(report)


def test_a_mask_for_keras():
    layers = [keras.Input((3,)), keras.layers.Dense(4), keras.layers.LayerNormalization()]
    model, spec = keras.Sequential(layers), SPARING | {"eps": 1e-7, "eps_mode": "raw"}
    optimizer = keras.optimizers.AdamW(weight_decay=0.1)
    pasted(compare(spec, optimizer, model).findings[0].code, optimizer=optimizer, model=model)
    assert compare(spec, optimizer, model)


def test_a_fix_in_words_comes_with_a_line_to_paste():
    spec = SPARING | {"weight_decay": {"value": 0.1, "exclude": ["embedding"]}}
    report = compare(spec, lambda params: torch.optim.AdamW(params, weight_decay=0.1))
    assert report.findings[0].code is None and report.replacement in str(report)
    assert compare(spec, pasted(f"lambda model: {report.replacement}"))


def test_a_fix_for_a_spec():
    original = {"name": "rmsprop", "lr": 0.01, "clip_norm": 0.5, "eps": 1e-5}
    report = compare(original, "rmsprop")
    changes = (re.fullmatch(r"in b, set (\S+) to (.*)", x.fix).groups() for x in report.findings)
    assert compare(original, {"name": "rmsprop"} | {key: float(x) for key, x in changes})


def one_cycle(params):
    return lr_scheduler.OneCycleLR(torch.optim.Adam(params), 0.01, total_steps=5000)


def test_a_schedule_that_cannot_be_spelled_is_not_said_to_be_missing_in_the_library():
    report = compare(one_cycle, torch.optim.Adam)
    assert report.findings[0].fix == "no schedule of torch was found that gives a's lr"
    assert compare(one_cycle, pasted(f"lambda model: {report.replacement}"))


@pytest.mark.long
def test_a_momentum_that_does_not_cycle_is_not_taken_for_another_rule():
    port = optax.adam(optax.cosine_onecycle_schedule(5000, 0.01))
    params = {"kernel": jax.numpy.zeros((3, 4))}
    assert compare(one_cycle, port, params, steps=50, horizon=None).causes[0] == "betas"


def test_a_warm_up_and_a_fall_are_written_with_their_own_numbers():
    rate = lambda n: n / 10 if n < 10 else max((30 - n) / 20, 0)  # noqa: E731
    report = compare(with_scheduler(lambda x: lr_scheduler.LambdaLR(x, rate)), optax.sgd(0.1))
    assert "init_value=0.1, end_value=0.0, transition_steps=20" in report.findings[0].fix


def test_no_line_selects_by_roles_that_were_guessed_from_shapes():
    """Without names a norm's gain looks like a bias, and the line would decay it."""
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LayerNorm(2))
    kernel, *vectors = model.parameters()
    original = torch.optim.AdamW([{"params": [kernel]}, {"params": vectors, "weight_decay": 0}])
    report = compare(original, keras.optimizers.AdamW())
    assert report.replacement is None and "pass your model as params for a line" in str(report)
    assert re.search(r"in parameter \d\.$", report.place)
    assert "'exclude': ['bias', 'norm']" in compare(original, "adam", model).replacement


def test_a_class_of_ones_own_gets_a_line_to_paste():
    mine = type("Mine", (keras.optimizers.SGD,), {})
    report = compare(SGD, mine(0.2))
    assert report.causes == ["lr"] and report.replacement in str(report)
