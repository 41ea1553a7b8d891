import json

import d3rlpy
import pytest
import torch
from torch import nn

import optiframe
from optiframe_torch.hosts.d3rlpy import SpecFactory
from support.hosts import FULL_CHAIN, flat
from support.hosts.d3rlpy import ENCODER, Dqn, dataset


def decayed(optimizer):
    """The names of the parameters that move without a gradient."""
    (group,) = optimizer.param_groups
    for param in group["params"]:
        nn.init.ones_(param)
        param.grad = torch.zeros_like(param)
    optimizer.step()
    return {n for n, p in zip(group["param_names"], group["params"], strict=True) if p.min() < 1}


def sparing(*roles):
    return SpecFactory({"name": "adamw", "weight_decay": {"value": 0.5, "exclude": roles}})


def test_the_config_is_plain_json_and_outlives_the_spec_file(tmp_path):
    spec = optiframe.Spec(FULL_CHAIN | {"groups": [{"match": "bias", "rule": "sgd"}]})
    spec.save(path := tmp_path / "spec.yaml")
    factory = SpecFactory(path, 2.0, d3rlpy.optimizers.WarmupSchedulerFactory(5))
    path.unlink()
    text = d3rlpy.algos.DQNConfig(optim_factory=factory).serialize()
    saved = json.loads(text)["optim_factory"]
    assert (saved["type"], optiframe.Spec(saved["params"]["spec"])) == ("optiframe", spec)
    loaded = d3rlpy.algos.DQNConfig.deserialize(text).optim_factory
    assert loaded == factory
    assert (loaded.clip_grad_norm, loaded.lr_scheduler_factory.warmup_steps) == (2.0, 5)


def test_a_bad_spec_is_refused_at_once():
    with pytest.raises(optiframe.SpecError, match="clip_norm"):
        SpecFactory({"name": "adam", "clip_nrom": 1.0})


def test_d3rlpys_own_clipping_and_scheduler_work_on_top():
    def train(make):
        scheduler = d3rlpy.optimizers.WarmupSchedulerFactory(5)
        factory = make(clip_grad_norm=0.01, lr_scheduler_factory=scheduler)
        return Dqn().fit(Dqn().config(factory).create(), 0).weights()

    ours = train(lambda **options: SpecFactory("sgd", **options))
    assert ours == pytest.approx(train(d3rlpy.optimizers.SGDFactory), abs=1e-7)


def test_tied_weights_and_coinciding_names_get_their_roles():
    first = nn.Sequential(nn.Embedding(4, 3), nn.LayerNorm(3), nn.Linear(3, 4))
    first[2].weight = first[0].weight
    second = nn.Sequential(nn.Conv1d(2, 2, 1), nn.GRU(2, 2), first[1])
    modules = [*first.named_modules(), *second.named_modules()]
    optimizer = sparing("bias", "norm", "embedding").create(modules, 0.1, False).optim
    assert len(optimizer.param_groups[0]["params"]) == 10
    assert decayed(optimizer) == {"1.0.weight", "1.1.weight_ih_l0", "1.1.weight_hh_l0"}


def test_a_decision_transformer_decays_what_gpt_adamw_does():
    def build(factory):
        algo = d3rlpy.algos.DiscreteDecisionTransformerConfig(
            optim_factory=factory, encoder_factory=ENCODER, num_layers=1, num_heads=2
        ).create()
        algo.build_with_dataset(dataset(discrete=True))
        return algo.impl.modules

    stock = build(d3rlpy.optimizers.GPTAdamWFactory(weight_decay=0.5))
    (group,) = (g for g in stock.optim.optim.param_groups if g["weight_decay"])
    chosen = set(group["params"])
    expected = {name for name, p in stock.transformer.named_parameters() if p in chosen}
    assert decayed(build(sparing("bias", "norm", "embedding")).optim.optim) == expected


def test_a_log_deviation_is_no_kernel():
    algo = d3rlpy.algos.IQLConfig(actor_optim_factory=sparing("other")).create()
    algo.build_with_dataset(dataset(discrete=False))
    names = {name for name, _ in algo.impl.modules.policy.named_parameters()}
    assert names - decayed(algo.impl.modules.actor_optim.optim) == {"_logstd"}


def test_the_state_can_be_copied_to_another_algorithm_and_reset():
    job = Dqn()
    source, other = (job.config(SpecFactory(FULL_CHAIN)).create() for _ in range(2))
    job.fit(source, 0)
    other.build_with_dataset(dataset(discrete=True))
    other.copy_q_function_from(source)
    other.copy_q_function_optim_from(source)
    for algo in (source, other):
        algo.impl.update_target()
    assert list(job.fit(other, 1).average()) == list(job.fit(source, 1).average())

    other.reset_optimizer_states()
    outcome = job.fit(other, 2)
    assert outcome.metrics()[0]["step"] == 8
    assert list(flat(source.impl.q_function.parameters())) != list(outcome.weights())
