"""A refusal advises only the flags that read the file, on a command that has them."""

import itertools
import json
import re
import shlex

import pytest
import yaml

import optiframe
from optiframe import Spec, SpecError, from_native
from optiframe.cli import main

ADAM = "{_target_: torch.optim.Adam, lr: 0.1}"
COSINE = "{_target_: torch.optim.lr_scheduler.CosineAnnealingLR, T_max: '???'}"
READABLE = {
    "several": f"actor: {{optimizer: {ADAM}, scheduler: {COSINE}}}\ncritic_optimizer: {ADAM}",
    "one of two": f"a: {{optimizer: {{_target_: my.Adam}}}}\nb: {{optimizer: {ADAM}}}",
    "all at once": f"optimizer: {{_target_: torch.optim.SGD, lr: '???'}}\nsched: {COSINE}\nema: 1",
    "no library": "optimizer: {type: AdamW, lr: 1e-4, weight_decay: 0.05}",
    "no rate": "optimizer: {name: adam}",
    "one library's range": "optimizer: {name: sgd, nesterov: true}",
    "a program's keys": "optimizer: {name: adamw, lr: 0.1, warmup_steps: 10}",
    "trainer": "training: {learning_rate: 1e-4, weight_decay: 0.1, warmup_steps: 5}",
    "muon": "{learning_rate: 1e-4, lr_scheduler_type: cosine, use_muon: true}",
}
HOPELESS = {
    "custom": ("a: {optimizer: {_target_: my.A}}\nb: {optimizer: {_target_: my.B}}", "my.B is not"),
    "bad value": (f"optimizer: {{_target_: torch.optim.SGD, lr: -1}}\nsched: {COSINE}", "got -1"),
    "bad in all": ("optimizer: {type: AdamW, lr: -1}", "got -1"),
    "8 bits": ("{per_device_train_batch_size: 1, learning_rate: 1, optim: lion_8bit}", "lion_8bit"),
    "open key": ("optimizer: {_target_: torch.optim.Adam, lr: '???', eps: '${e}'}", r"\.eps: "),
    "misspelt": ("optimizer: {type: AdamW, lr: 1, betass: 1}", "AdamW with betass"),
}
UNREAD = {
    "DeepSpeed": (
        """
        train_batch_size: 8
        gradient_accumulation_steps: auto
        gradient_clipping: 0.5
        optimizer: {type: Adam, params: {lr: 0.001, betas: [0.8, 0.9], weight_decay: 0.1}}
        scheduler: {type: WarmupDecayLR, params: {warmup_num_steps: 10, total_num_steps: 100}}
        """,
        {"name": "adamw", "betas": [0.8, 0.9], "weight_decay": 0.1, "clip_norm": 0.5}
        | {"lr": {"schedule": "linear", "peak": 0.001, "warmup_steps": 10, "steps": 100}},
    ),
    "timm": (
        "{opt: sgd, lr: 0.4, momentum: 0.9, weight_decay: 2e-5, sched: cosine, epochs: 90,"
        " model_ema: false, model_ema_decay: 0.99, clip_grad: null}",
        {"name": "sgd", "momentum": 0.9, "nesterov": True}
        | {"lr": {"schedule": "cosine", "peak": 0.4, "steps": 90, "unit": "epochs"}}
        | {"weight_decay": {"value": 2e-5, "mode": "l2", "exclude": ["bias", "norm"]}},
    ),
    "MaxText": (
        "{opt_type: adamw, learning_rate: 0.01, adam_b1: 0.8, steps: 200,"
        " warmup_steps_fraction: 0.05, learning_rate_schedule_steps: -1}",
        {"name": "adamw", "betas": [0.8, 0.95], "weight_decay": 0.1, "clip_norm": 1}
        | {
            "lr": {
                "schedule": "cosine",
                "peak": 0.01,
                "steps": 200,
                "warmup_steps": 10,
                "end": 1e-3,
            }
        },
    ),
    "RL Zoo": (
        "Pole-v1: {policy: MlpPolicy, n_timesteps: !!float 1e5, n_steps: 32,"
        " learning_rate: lin_0.001}",
        {"name": "adam", "eps": 1e-5, "clip_norm": 0.5}
        | {"lr": {"schedule": "linear", "peak": 0.001, "steps": 100_000, "unit": "timesteps"}},
    ),
    "": (
        "{optimizer: rmsprop, learning_rate: 0.01, batch_size: 32, grad_clip: 5,"
        " lr_scheduler: cosine, max_steps: 50}",
        {"name": "rmsprop", "clip_norm": 5}
        | {"lr": {"schedule": "cosine", "peak": 0.01, "steps": 50}},
    ),
}
BLANKS = {"RATE": 0.1, "LENGTH": 1000, "INTERVAL": "step"}
VALUES = {"--lr": ["0.1"], "--steps": ["1000"], "--interval": ["step", "epoch"], "--partial": [""]}


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    """Runs a command in a folder whose `in.yaml` holds the text."""
    monkeypatch.chdir(tmp_path)

    def run(text, command):
        (tmp_path / "in.yaml").write_text(text)
        return main(shlex.split(command)), capsys.readouterr().err

    return run


def advised(message):
    """Every set of flags that the message advises."""

    def filled(text):
        flags = [[f"{flag} {x}" for x in VALUES[flag]] for flag in VALUES if flag in text]
        return [" ".join(each) for each in itertools.product(*flags)]

    listed = re.search(r"The candidates: (.*)\.$", message, re.MULTILINE)
    if not listed:
        return filled(message)
    flag = "--select" if "--select" in message else "--from"
    return [f"{flag} {x.split()[0]} {rest}" for x in listed[1].split(", ") for rest in filled(x)]


@pytest.mark.parametrize("text", READABLE.values(), ids=READABLE)
def test_every_flag_that_is_advised_reads_the_file(text, run):
    status, message = run(text, "convert in.yaml")
    assert status == 2
    for flags in advised(message):
        assert run(text, f"convert in.yaml {flags}")[0] == 0, flags


def test_a_choice_that_would_be_refused_is_not_offered(run):
    message = run(READABLE["one of two"], "convert in.yaml")[1]
    assert "The candidates: b.optimizer." in message
    assert "a.optimizer cannot be read" in message
    assert "optimizer.warmup_steps" in run(READABLE["a program's keys"], "convert in.yaml")[1]
    assert "torch" not in run(READABLE["one library's range"], "convert in.yaml")[1]


@pytest.mark.parametrize(("text", "cause"), HOPELESS.values(), ids=HOPELESS)
def test_no_flag_is_advised_where_none_would_help(text, cause, run):
    status, message = run(text, "convert in.yaml")
    assert status == 2
    assert re.search(cause, message)
    assert "--" not in message


@pytest.mark.parametrize("command", ["show in.yaml", "diff in.yaml adam"])
@pytest.mark.parametrize("name", ["several", "all at once", "no library", "muon"])
def test_a_command_without_those_flags_gives_the_convert_that_works(name, command, run):
    status, message = run(READABLE[name], command)
    assert status == 2
    commands = re.findall(r"optiframe (convert .*)", message)
    assert commands
    for advice in commands:
        message = message.replace(advice, "")
        for blank, value in BLANKS.items():
            advice = advice.replace(blank, str(value))
        assert run(READABLE[name], advice)[0] == 0
        assert run("", "show spec.yaml")[0] == 0
    assert "--" not in message


@pytest.mark.filterwarnings("ignore::optiframe.errors.OptiframeWarning")
@pytest.mark.parametrize("name", ["several", "all at once", "no library", "muon"])
def test_compare_gives_the_from_native_that_reads_a_dict(name):
    config = yaml.safe_load(READABLE[name])
    with pytest.raises(SpecError) as error:
        optiframe.compare(config, "adam")
    calls = re.findall(r"optiframe\.from_native\(.*\)", str(error.value))
    assert calls
    for call in calls:
        assert isinstance(eval(call, {"optiframe": optiframe, "config": config, **BLANKS}), Spec)


def test_show_reads_a_config_that_needs_no_answers(run):
    assert run(f"optimizer: {ADAM}", "show in.yaml") == (0, "")


@pytest.mark.parametrize("title", UNREAD)
def test_a_format_that_is_not_read_gets_the_nearest_spec_and_no_flag(title, run):
    text, nearest = UNREAD[title]
    commands = ["convert in.yaml", "convert in.yaml --partial", "show in.yaml"]
    if title:
        commands += [f"convert in.yaml --from {x}" for x in ("torch", "transformers", "d3rlpy")]
        with pytest.raises(SpecError, match=f"this format is not read.*{title}"):
            Spec(yaml.safe_load(text))
    for command in commands:
        status, message = run(text, command)
        assert status == 2
        assert re.search(f"this format is not read.*{title}.*only the nearest", message)
        assert "--" not in message
        assert Spec(json.loads(re.search(r"\{.*\}", message)[0])) == Spec(nearest)


def test_a_spec_is_not_told_of_a_dialect_that_would_refuse_it():
    with pytest.raises(SpecError, match="it fails too: beta_2") as error:
        Spec({"class_name": "Adam", "config": {"beta_2": 2}})
    assert "add dialect" not in str(error.value)


def test_from_native_sends_a_spec_to_spec():
    with pytest.raises(SpecError, match="this is an optiframe spec"):
        from_native(Spec("ranger").to_dict())
