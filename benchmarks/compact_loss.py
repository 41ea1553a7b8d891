"""The held-out loss with compact state, over that with float32 state.

One task fine-tunes distilgpt2, and the other trains a small transformer on bytes from scratch. The
text is Python's own reference manual. A seed fixes the batches and the small model's first weights,
so runs of one seed differ only in their optimizer. The weights are float32, and nothing drops out.
"""

import argparse
import functools
import json
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import bitsandbytes
import torch
import transformers
from fine_tuning import CONTEXT, MODEL, evaluate, loss_of, manual, shuffled_rows, windows
from timing import print_table

import optiframe

SEEDS = (0, 1, 2)
STATES = ("float32", "bfloat16", "8bit", "bitsandbytes")
RULES = {
    "adamw": {"weight_decay": 0.01},
    "lion": {"weight_decay": 0.1},
    "muon": {"weight_decay": 0.01, "ns_precision": "bfloat16"},
}


class Task(NamedTuple):
    model: Callable
    rows: Callable
    batch: int
    autocast: bool


def pretrained():
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def untrained():
    sizes = {"n_positions": CONTEXT, "n_embd": 128, "n_layer": 2, "n_head": 4}
    config = transformers.GPT2Config(vocab_size=256, bos_token_id=0, eos_token_id=0, **sizes)
    return transformers.GPT2LMHeadModel(config)


def byte_windows():
    return shuffled_rows(list(manual().encode()), held_out=256)


TASKS = {
    "small": Task(untrained, functools.cache(byte_windows), batch=8, autocast=False),
    "distilgpt2": Task(pretrained, functools.cache(windows), batch=2, autocast=True),
}
# The task, the rule, the highest rate and the steps. Muon's products cost distilgpt2 the most.
TRIALS = [
    ("small", "adamw", 2e-3, 1200),
    ("distilgpt2", "adamw", 1e-4, 60),
    ("small", "lion", 1.5e-4, 1200),
    ("small", "lion", 4e-4, 1200),
    ("small", "muon", 4e-3, 1200),
    ("distilgpt2", "lion", 2e-5, 60),
    ("distilgpt2", "muon", 4e-4, 30),
]


def build(rule, state, lr, model):
    if state == "bitsandbytes":
        return bitsandbytes.optim.AdamW8bit(model.parameters(), lr=lr, **RULES[rule])
    compact = {} if state == "float32" else {"precision": {"state": state}}
    return optiframe.to_torch({"name": rule, "lr": lr, **RULES[rule], **compact}, model)


def train(trial, state, seed):
    """The held-out loss before and after."""
    name, rule, lr, steps = trial
    task = TASKS[name]
    training, held_out = task.rows()
    torch.manual_seed(seed)
    model = task.model().eval()
    optimizer, before = build(rule, state, lr, model), evaluate(model, held_out)
    # The rate rises for a tenth of the run. It then falls to zero, so no one batch sways the loss.
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(10 * (step + 1) / steps, (1 - step / steps) / 0.9, 1.0)
    )
    epochs = range(math.ceil(steps * task.batch / len(training)))
    order = torch.cat([torch.randperm(len(training)) for _ in epochs])
    for batch in training[order].split(task.batch)[:steps]:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=task.autocast):
            loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        scheduler.step()
    return before, evaluate(model, held_out)


class Record:
    """The losses of finished runs. With a file, a later call goes on where an earlier one ended."""

    def __init__(self, path):
        self.path = path
        self.losses = json.loads(path.read_text()) if path and path.exists() else {}

    def of(self, trial, state, seed):
        key = "{}, {} at {:g} for {} steps".format(*trial) + f", {state}, seed {seed}"
        if key not in self.losses:
            start = time.perf_counter()
            before, after = self.losses[key] = train(trial, state, seed)
            seconds = time.perf_counter() - start
            print(f"{key}: from {before:.4f} to {after:.4f} in {seconds:.0f} s", flush=True)
            if self.path:
                self.path.write_text(json.dumps(self.losses, indent=1))
        return self.losses[key]


def rows_of(trial, states, record):
    def losses(state):
        return zip(*(record.of(trial, state, seed) for seed in SEEDS), strict=True)

    _, reference = losses("float32")
    for state in states:
        if state == "bitsandbytes" and trial[1] != "adamw":
            continue
        before, after = losses(state)
        yield (
            state,
            f"{statistics.mean(before):.4f}",
            f"{statistics.mean(after):.4f}",
            f"{sum(after) / sum(reference) - 1:+.2%}",
            ", ".join(f"{a / b - 1:+.2%}" for a, b in zip(after, reference, strict=True)),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--rules", nargs="+", choices=RULES, default=RULES)
    parser.add_argument("--states", nargs="+", choices=STATES, default=STATES)
    parser.add_argument("--record", type=Path, help="a file of finished runs, which are skipped")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    record = Record(args.record)
    for trial in TRIALS:
        if trial[0] in args.tasks and trial[1] in args.rules:
            rows = list(rows_of(trial, args.states, record))
            title = "{}, {} at {:g} for {} steps".format(*trial)
            print_table([title, "loss before", "loss after", "gap to float32", "by seed"], rows)
            print()


if __name__ == "__main__":
    main()
