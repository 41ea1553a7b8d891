"""What the real libraries write is read whole, and a key that is added to it is not lost."""

import dataclasses
import json
import re

import d3rlpy
import pytest
import transformers
from d3rlpy.base import LearnableConfigWithShape

from optiframe import OptiframeWarning, SpecError, from_native

pytestmark = pytest.mark.filterwarnings("error::optiframe.errors.OptiframeWarning")


def test_an_argument_that_a_subclass_adds_is_an_error_only_when_it_is_on(tmp_path):
    @dataclasses.dataclass
    class Arguments(transformers.TrainingArguments):
        use_muon: bool = False
        muon_momentum: float = 0.95

    keywords = {"output_dir": str(tmp_path), "max_steps": 10, "use_cpu": True}
    plain = from_native(transformers.TrainingArguments(**keywords))
    assert from_native(Arguments(**keywords)) == plain
    with pytest.raises(SpecError, match=r"use_muon, muon_momentum.*partial=True"):
        from_native(Arguments(**keywords, use_muon=True))
    with pytest.warns(OptiframeWarning, match="left out.*use_muon"):
        assert from_native(Arguments(**keywords, use_muon=True), partial=True) == plain


def test_the_arguments_are_read_in_each_form_that_they_save(tmp_path):
    arguments = transformers.Seq2SeqTrainingArguments(str(tmp_path), max_steps=10, use_cpu=True)
    for saved in (json.loads(arguments.to_json_string()), arguments.to_sanitized_dict()):
        assert from_native(saved) == from_native(arguments)


def test_each_of_the_trainers_names_with_bits_is_read_or_refused_by_name(tmp_path):
    names = [x.value for x in transformers.training_args.OptimizerNames if "bit" in x.value]
    adamw = [x for x in names if re.fullmatch(r"(paged_)?adamw_.*8bit", x)]
    assert 4 <= len(adamw) < len(names)
    for name in names:
        arguments = transformers.TrainingArguments(
            str(tmp_path), max_steps=10, use_cpu=True, optim=name, adam_beta2=0.9
        )
        if name in adamw:
            with pytest.warns(OptiframeWarning, match=f"^optim: {name} is read as adamw"):
                spec = from_native(arguments)
            assert (spec.name, spec.rule.betas[1], spec.precision.state) == ("adamw", 0.9, "8bit")
        else:
            with pytest.raises(SpecError, match=f"^optim: got '{name}'"):
                from_native(arguments)


def test_each_optimizer_of_each_d3rlpy_algorithm_is_read_with_its_rate():
    configs = [
        x() for name, x in vars(d3rlpy.algos).items() if name.endswith("Config") and is_real(x)
    ]
    assert len(configs) > 20
    for config in configs:
        saved = json.loads(LearnableConfigWithShape((3,), 2, config).serialize())
        settings = saved["config"]["params"]
        for key in (key for key in settings if key.endswith("optim_factory")):
            rate = settings[key.replace("optim_factory", "learning_rate")]
            spec = from_native(saved, select=key)
            if not {"warmup_tokens", "final_tokens"} <= settings.keys():
                assert getattr(spec.lr, "peak", spec.lr) == rate, (type(config), key)


def is_real(config_class):
    return "get_type" in vars(config_class)
