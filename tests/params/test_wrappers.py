"""A wrapped torch model has the names of the plain one."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from optiframe import Optimizer, SpecError, explain, to_torch

pytestmark = pytest.mark.filterwarnings("error::optiframe.OptiframeWarning")

WRAPPERS = [checkpoint_wrapper, torch.compile, nn.DataParallel]
FROZEN = {"name": "adam", "groups": [{"match": r"re:^h\.\d+\.attn", "frozen": True}]}


def network(wrap=lambda block: block):
    first, second = (
        nn.ModuleDict({"attn": nn.Linear(2, 2), "bn": nn.BatchNorm1d(2)}) for _ in range(2)
    )
    return nn.ModuleDict({"h": nn.ModuleList([first, wrap(second)])})


def stepped(optimizer):
    for param in optimizer.param_groups[0]["params"]:
        param.grad = torch.ones_like(param)
    optimizer.step()
    return optimizer


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_wrapper_at_any_depth_changes_no_row(wrap):
    plain = list(explain(FROZEN, network()))
    assert list(explain(FROZEN, wrap(network(wrap)))) == plain
    assert [row.rule == "frozen" for row in plain] == [True, True, False, False] * 2


def test_named_parameters_lose_the_wrappers_too():
    model = nn.DataParallel(network(torch.compile))
    assert to_torch(FROZEN, model.named_parameters()).paths() == to_torch(FROZEN, model).paths()


def test_a_pattern_may_spell_out_a_wrapper_and_a_layer_may_be_called_module():
    spec = {"name": "sgd", "groups": [{"match": "module.h.0", "frozen": True}]}
    assert [x.lr for x in explain(spec, nn.DataParallel(network()))] == [0] * 4 + [1e-3] * 4
    assert explain(spec, nn.ModuleDict({"module": network()}))[0].name == "module.h.0.attn.weight"


def test_such_a_pattern_also_finds_a_parameter_whose_layout_the_spec_states():
    stated = [{"match": "0.attn.weight", "stacked": 1}]
    spec = {
        "name": "sgd",
        "groups": [{"match": "module.h.0", "frozen": True}],
        "parameters": stated,
    }
    assert [x.lr for x in explain(spec, nn.DataParallel(network()))] == [0] * 4 + [1e-3] * 4


def test_state_under_wrapped_names_loads(tmp_path):
    model = nn.DataParallel(network(torch.compile))
    saved = stepped(to_torch("adam", model.named_parameters())).state_dict()
    assert "module.h.1._orig_mod.attn.weight" in saved["param_groups"][0]["param_names"]
    (resumed := to_torch("adam", model)).load_state_dict(saved)
    assert resumed.metrics["step"] == 1

    model.module["h"][1].bn.running_mean.fill_(3)
    model.module["h"][1].attn.bias.requires_grad_(False).fill_(4)
    Optimizer("adam", model).save(tmp_path / "run", params=True)
    Optimizer("adam", plain := network()).load(tmp_path / "run")
    assert plain["h"][1].bn.running_mean.tolist() == [3, 3]
    assert plain["h"][1].attn.bias.tolist() == [4, 4]


@pytest.mark.parametrize(
    "keys",
    [
        {"weight_decay": {"exclude": ["norm"]}},
        {"weight_decay": {"exclude": ["bias", "norm", "embedding"]}},
        {"groups": [{"match": "norm", "frozen": True}]},
    ],
)
def test_roles_that_only_layers_tell_are_refused_without_them(keys):
    with pytest.raises(SpecError, match=r"without their layers .* Pass the model"):
        to_torch({"extends": "decision_transformer", **keys}, network().parameters())


def test_telling_names_will_do_for_the_layers():
    spec = {"name": "adamw", "weight_decay": {"value": 1, "exclude": ["norm"]}}
    assert [x.weight_decay for x in explain(spec, network().named_parameters())] == [1, 1, 0, 0] * 2
