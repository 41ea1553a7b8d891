"""Roles and layouts in the models of transformers, timm, PEFT and TorchRL."""

import re

import pytest
import torch
import transformers
from torch import nn

from optiframe import explain, to_torch
from support import timm_models

pytestmark = pytest.mark.filterwarnings("error::optiframe.OptiframeWarning")

SPARING = {"name": "adamw", "weight_decay": {"value": 0.1, "exclude": ["bias", "norm"]}}
T5_TABLE = r"relative_attention_bias\.weight$"
FAMILIES = {
    **dict.fromkeys(["gpt2", "llama", "gemma2", "qwen3", "bert", "bart", "gpt_neox", "opt"]),
    **dict.fromkeys(["mixtral", "qwen2_moe", "gpt_oss", "deepseek_v3", "jamba"]),
    **dict.fromkeys(["vit", "swin", "convnext", "dinov2", "clip", "whisper"]),
    "t5": T5_TABLE,
    "switch_transformers": T5_TABLE,
    "wav2vec2": r"parametrizations\.weight\.original0$",
    "resnet": r"normalization\.weight$",
    "mamba": r"^norm_f\.weight$",
    "mamba2": r"^norm_f\.weight$",
}
"""Each with the parameters in which the Trainer differs, as docs/models.md says."""


def family(name, **options):
    with torch.device("meta"):
        return transformers.AutoModel.from_config(
            transformers.AutoConfig.for_model(name, **options)
        )


def decayed(spec, model):
    return {row.name for row in explain(spec, model) if row.weight_decay}


def decayed_by_trainer(model):
    names = transformers.Trainer.get_decay_parameter_names(None, model)
    return {name for name, x in model.named_parameters() if x.requires_grad and name in names}


def told(model):
    rows = explain("muon", model)
    assert [row.name for row in rows if row.guessed] == []
    return {row.name: (row.role, row.layout) for row in rows}


@pytest.mark.parametrize("name", FAMILIES)
def test_decay_by_role_is_the_trainers_but_where_the_docs_say(name):
    model = family(name)
    differing = {x for x in told(model) if FAMILIES[name] and re.search(FAMILIES[name], x)}
    assert decayed(SPARING, model) ^ decayed_by_trainer(model) == differing
    assert bool(differing) == bool(FAMILIES[name])


def test_the_gpt2_preset_also_spares_the_embeddings():
    model = family("gpt2")
    assert decayed("gpt2", model) ^ decayed_by_trainer(model) == {"wte.weight", "wpe.weight"}


def test_what_custom_modules_hold():
    found = told(family("vit"))
    assert {found[f"embeddings.{x}"][0] for x in ("cls_token", "position_embeddings")} == {
        "embedding"
    }
    found = told(family("mamba"))
    assert {found[f"layers.0.mixer.{x}"][0] for x in ("A_log", "D")} == {"other"}
    found = told(family("gpt_oss", num_local_experts=4, hidden_size=16, intermediate_size=24))
    assert found["layers.0.mlp.experts.gate_up_proj"] == ("kernel", "4 x (out 48, in 16)")
    assert found["layers.0.mlp.experts.gate_up_proj_bias"] == ("bias", "4 x (48)")
    assert told(family("gpt2"))["h.0.mlp.c_fc.weight"] == ("kernel", "out 3072, in 768")


def test_muon_gives_each_of_mixtrals_experts_the_update_that_it_would_get_alone():
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_local_experts": 3, "vocab_size": 8}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
    model = transformers.MixtralModel(transformers.MixtralConfig(**sizes, **heads)).double()
    stack, alone = model.layers[0].mlp.experts.down_proj, nn.Linear(4, 4, bias=False).double()
    stack.grad = torch.randn_like(stack)
    alone.weight.data, alone.weight.grad = stack[1].detach().clone(), stack.grad[1].clone()
    for each in (model, alone):
        to_torch({"name": "muon", "lr": 0.1}, each).step()
    torch.testing.assert_close(stack[1], alone.weight, rtol=0, atol=1e-12)


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "convnextv2_atto", "swin_s3_tiny_224"])
def test_timms_kernels_are_those_of_its_layers_and_its_tables_are_spared(name):
    with torch.device("meta"):
        model = timm_models.load().create_model(name)
    layers = {
        f"{n}.weight" for n, x in model.named_modules() if isinstance(x, (nn.Linear, nn.Conv2d))
    }
    assert {name for name, (role, _) in told(model).items() if role == "kernel"} == layers
    assert decayed("gpt2", model) == layers


def test_pefts_adapters():
    import peft

    base = nn.ModuleDict({"embed": nn.Embedding(9, 6), "fc": nn.Linear(6, 4)})
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=2, target_modules=["embed", "fc"], use_dora=True)
    )
    rows = {x.name.removeprefix("base_model.model."): x for x in explain("muon", model)}
    assert {name: (x.role, x.rule) for name, x in rows.items() if x.rule != "frozen"} == {
        "embed.lora_embedding_A.default": ("kernel", "muon"),
        "embed.lora_embedding_B.default": ("kernel", "muon"),
        "embed.lora_magnitude_vector.default.weight": ("norm", "adamw"),
        "fc.lora_A.default.weight": ("kernel", "muon"),
        "fc.lora_B.default.weight": ("kernel", "muon"),
        "fc.lora_magnitude_vector.default.weight": ("norm", "adamw"),
    }


def test_torchrls_stacked_critics():
    from tensordict.nn import TensorDictModule
    from torchrl.modules import ValueOperator
    from torchrl.objectives import TD3Loss

    actor = TensorDictModule(nn.Linear(3, 2), ["observation"], ["action"])
    critic = ValueOperator(nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Linear(4, 1)))
    found = told(TD3Loss(actor, critic, bounds=(-1, 1), num_qvalue_nets=2))
    assert found["qvalue_network_params.module.0.weight"] == ("kernel", "2 x (out 4, in 3)")
    assert found["qvalue_network_params.module.0.bias"] == ("bias", "2 x (4)")
    assert found["qvalue_network_params.module.1.weight"] == ("norm", "2 x (4)")
