"""Fine-tunes distilgpt2 at a small rate, in float32 and in pure bfloat16.

At this rate most updates are below half the spacing of a bfloat16 weight, so stock AdamW loses
them. The text is Python's own reference manual. Every run has the same batches, and no dropout.
"""

import argparse
import time
from pydoc_data.topics import topics

import torch
import transformers
from timing import print_table

import optiframe

MODEL = "distilbert/distilgpt2"
SETTINGS = {"lr": 1e-5, "weight_decay": 0.01}
CONTEXT, BATCH, HELD_OUT = 64, 2, 32


def ours(model):
    return optiframe.to_torch({"name": "adamw", **SETTINGS}, model)


def stock(model):
    return torch.optim.AdamW(model.parameters(), fused=True, **SETTINGS)


RUNS = {
    "float32": (torch.float32, ours),
    "bfloat16": (torch.bfloat16, ours),
    "bfloat16, torch.optim.AdamW": (torch.bfloat16, stock),
}


def manual():
    # Topics quote each other, and a paragraph must not be both trained on and held out.
    texts = (topics[name] for name in sorted(topics))
    paragraphs = dict.fromkeys(" ".join(p.split()) for text in texts for p in text.split("\n\n"))
    return "\n".join(paragraphs)


def shuffled_rows(tokens, held_out):
    """Rows of tokens: those to train on, and those held out."""
    rows = torch.tensor(tokens).unfold(0, CONTEXT, CONTEXT)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return rows[held_out:], rows[:held_out]


def windows():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    return shuffled_rows(tokenizer(manual(), verbose=False).input_ids, HELD_OUT)


def loss_of(model, rows):
    logits = model(rows, use_cache=False).logits[:, :-1].float()
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


@torch.no_grad()
def evaluate(model, rows):
    return torch.stack([loss_of(model, batch) for batch in rows.split(8)]).mean().item()


def fine_tune(dtype, build, batches, held_out):
    """The held-out loss before and after."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).eval()
    optimizer, before = build(model), evaluate(model, held_out)
    for batch in batches:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
    return before, evaluate(model, held_out)


def results(batches, held_out):
    reference = None
    for name, (dtype, build) in RUNS.items():
        start = time.perf_counter()
        before, after = fine_tune(dtype, build, batches, held_out)
        reference = reference or after
        seconds = f"{time.perf_counter() - start:.0f}"
        yield name, f"{before:.4f}", f"{after:.4f}", f"{after / reference - 1:+.2%}", seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps
    transformers.logging.disable_progress_bar()
    training, held_out = windows()
    if not 0 < steps <= len(training) // BATCH:
        parser.error(f"--steps must be from 1 to {len(training) // BATCH}, which is one epoch")
    header = [f"{MODEL}, {steps} steps", "loss before", "loss after", "gap to float32", "seconds"]
    print_table(header, results(training.split(BATCH)[:steps], held_out))


if __name__ == "__main__":
    main()
