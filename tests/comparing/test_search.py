"""Differences that are planted in an optax chain, which `compare` cannot read."""

import jax
import jax.numpy as jnp
import optax
import pytest
import torch

import optiframe

ADAMW = {"name": "adamw", "lr": 1e-3, "weight_decay": 0.05}
COSINE = {"schedule": "cosine", "peak": 1e-3, "warmup_steps": 4, "steps": 20}
cosine = optax.warmup_cosine_decay_schedule(0, 1e-3, 4, 20)
long = pytest.mark.long


def compare(a, b, **options):
    return optiframe.compare(a, b, **{"steps": 12, "quiet": True} | options)


def adamw(rate=1e-3, **keywords):
    return optax.adamw(rate, **{"weight_decay": 0.05} | keywords)


def matrices(params):
    return jax.tree.map(lambda x: x.ndim > 1, params)


def planted(name, port, found, spec=ADAMW, marks=long):
    return pytest.param(spec, port, found, id=name, marks=marks)


@pytest.mark.parametrize(
    ("spec", "port", "found"),
    [
        planted(
            "clip",
            optax.chain(optax.clip_by_global_norm(0.7), adamw()),
            {"clip_norm": 0.7},
            marks=(),
        ),
        planted("mask", adamw(mask=matrices), {"weight_decay.exclude": ["bias", "norm"]}, marks=()),
        planted("no clip", adamw(), {"clip_norm": None}, ADAMW | {"clip_norm": 1.0}),
        planted(
            "no clip, and a rate",
            adamw(3e-4),
            {"clip_norm": None, "lr": 3e-4},
            ADAMW | {"clip_norm": 1.0},
        ),
        planted("by value", optax.chain(optax.clip(0.5), adamw()), {"clip_value": 0.5}),
        planted(
            "always clipped",  # To Adam, a lower limit is then nearly a larger epsilon.
            optax.chain(optax.clip_by_global_norm(0.01), adamw()),
            {"clip_norm": 0.01},
        ),
        planted(
            "one name",
            adamw(mask=lambda p: jax.tree.map(lambda _: True, p) | {"head": False}),
            {"weight_decay.exclude": ["head/kernel", "head/bias"]},
        ),
        planted(
            "numbers",
            adamw(3e-4, b1=0.8, b2=0.95, eps=2e-5),
            {"lr": 3e-4, "betas": [0.8, 0.95], "eps": 2e-5},
        ),
        planted(
            "l2",
            optax.chain(optax.add_decayed_weights(0.05), optax.adam(1e-3)),
            {"weight_decay.mode": "l2"},
        ),
        planted("accumulation", optax.MultiSteps(adamw(), 3), {"accumulate": 3}),
        planted("lookahead", optax.lookahead(adamw(), 5, 0.5), {"lookahead": True}),
        planted(
            "groups",
            optax.partition(
                {"usual": adamw(), "fast": adamw(1e-2), "frozen": optax.set_to_zero()},
                {"embed": "frozen", "hidden": "usual", "norm": "usual", "head": "fast"},
            ),
            {
                "groups": [
                    {"match": ["embedding"], "frozen": True},
                    {"match": ["head/kernel", "head/bias"], "lr_scale": 10},
                ]
            },
        ),
        planted("another rule", optax.lion(1e-3, weight_decay=0.05), {"name": "lion"}),
    ],
)
def test_it_finds_the_keys_and_their_values(spec, port, found):
    report = compare(spec, port)
    assert {x.key: x.b for x in report.findings} == found
    assert sum(x.share for x in report.findings) == pytest.approx(1)
    assert "b were found by matching" in str(report)


def test_a_schedule_that_is_one_step_ahead():
    report = compare(ADAMW | {"lr": COSINE}, adamw(lambda n: cosine(n + 1)))
    assert (report.causes, report.first_step) == (["lr"], 1)
    assert "b's schedule is one step ahead" in str(report)
    assert "at n - 1" in report.findings[0].fix


@long
def test_a_schedule_that_is_one_step_behind_a_torch_scheduler():
    def original(params):
        optimizer = torch.optim.AdamW(params, 1e-3, weight_decay=0.05)
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)

    decay = optax.cosine_decay_schedule(1e-3, 20)
    report = compare(original, adamw(lambda n: decay(n - 1)))
    assert report.causes == ["lr"]
    assert "one step behind" in report.findings[0].difference


@long
def test_an_unknown_schedule_in_plain_python_beside_another_difference():
    report = compare(ADAMW, adamw(lambda n: 1e-3 if n < 6 else 1e-4, eps=1e-5))
    rate, eps = sorted(report.findings, key=lambda x: x.key != "lr")
    assert (eps.key, eps.b) == ("eps", 1e-5)
    assert "0.001 and 0.0001 in update 7" in rate.difference


@long
def test_all_three_at_once():
    port = optax.chain(
        optax.clip_by_global_norm(0.5), adamw(lambda n: cosine(n + 1), mask=matrices)
    )
    report = compare(ADAMW | {"lr": COSINE}, port)
    assert sorted(report.causes) == ["clip_norm", "lr", "weight_decay.exclude"]


@long
@pytest.mark.parametrize("groups", [[], [{"match": "3", "lr_scale": 2.0}]], ids=["few", "all"])
def test_a_model_of_many_tensors(groups):
    """A group in the middle does not show on the few that are tried first."""
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(6)))
    labels = {str(i): i == 3 and bool(groups) for i in range(6)}
    port = optax.partition({x: adamw(1e-3 * (1 + x), mask=matrices) for x in (False, True)}, labels)
    report = compare(ADAMW, port, params=model, steps=5)
    assert sorted(report.causes) == ["groups"] * len(groups) + ["weight_decay.exclude"]
    assert report.unexplained == 0


@long
@pytest.mark.parametrize("limit", [5.0, 400.0])
def test_a_shrunk_model_is_clipped_as_the_whole_is(limit):
    sgd, model = {"name": "sgd", "lr": 0.1}, torch.nn.Linear(256, 256)
    report = compare(sgd | {"clip_norm": limit}, optax.sgd(0.1), params=model)
    assert (report.causes, report.unexplained) == (["clip_norm"], 0)


@long
def test_a_limit_that_only_large_gradients_reach():
    report = compare(ADAMW, optax.chain(optax.clip_by_global_norm(40), adamw()))
    assert (report.gradient_scale, [(x.key, x.b) for x in report.findings]) == (
        100,
        [("clip_norm", 40)],
    )
    assert "100 times as large" in str(report)


@long
def test_neither_side_can_be_read():
    report = compare(optax.sgd(0.1, 0.9), optax.sgd(0.1, 0.9, nesterov=True))
    assert [(x.key, x.a, x.b) for x in report.findings] == [("nesterov", False, True)]


@long
def test_it_says_when_no_option_closes_the_gap():
    bent = optax.stateless_with_tree_map(lambda g, _: jnp.sin(30 * g))
    report = compare({"name": "sgd", "lr": 0.1}, optax.chain(bent, optax.sgd(0.1)), steps=6)
    assert (report.causes, report.unexplained) == ([], 1)
    assert "No option of a spec closes the gap" in str(report)
    assert "optiframe.to_optax({'name': 'sgd', 'lr': 0.1})" in str(report)
