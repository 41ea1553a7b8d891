"""Rules and stages with reductions or matrices, on `nn.TransformerEncoder` on the CPU.

Arguments choose rows, by the start of their names.
"""

import functools
import logging
import sys
import warnings

import pytorch_optimizer
import torch
from new_rules import fastest, repeated
from other_rules import clipped_adamw, lbfgs_steps
from timing import BURST, interleaved, print_table
from torch_cpu import stock_muon
from workloads import ADAMW, HALF_MUON, LAMB

import optiframe

ENCODERS = {"0.6M": (128, 3), "12.6M": (512, 4)}
UNCHECKED = {"on_nonfinite": "ignore"}


@optiframe.register_rule("by_rows")
class ByRows(optiframe.Rule, frozen=True):
    """A rule as a user would write it: Adam with one second moment for each row."""

    def slots(self, shape):
        rows = (shape[0], *[1] * (len(shape) - 1))
        return {"m": optiframe.Slot(), "v": optiframe.Slot(shape=rows)}

    def update(self, xp, p, g, s, k):
        square = xp.mean(g * g, tuple(range(1, len(g.shape))))
        m, v = 0.9 * s["m"] + 0.1 * g, 0.99 * s["v"] + 0.01 * square
        return -k["lr"] * m / (xp.sqrt(v) + 1e-8), {"m": m, "v": v}


def by_rows_by_hand(params):
    means = [torch.zeros_like(p) for p in params]
    squares = [p.new_zeros(len(p), *[1] * (p.ndim - 1)) for p in params]

    @torch.no_grad()
    def step():
        for p, m, v in zip(params, means, squares, strict=True):
            square = p.grad.square()
            m.lerp_(p.grad, 0.1)
            v.lerp_(square.mean(1, keepdim=True) if p.ndim > 1 else square, 0.01)
            p.addcdiv_(m, v.sqrt().add_(1e-8), value=-1e-3)

    return step


def centralized_adamw(params):
    step = torch.optim.AdamW(params, fused=True).step

    @torch.no_grad()
    def call():
        for p in params:
            pytorch_optimizer.centralize_gradient(p.grad)
        step()

    return call


def muon_in_float32(params):
    """torch's Muon, with its rounding to bfloat16 taken out."""
    step = stock_muon(params)

    def call():
        rounding, torch.Tensor.bfloat16 = torch.Tensor.bfloat16, torch.Tensor.clone
        step()
        torch.Tensor.bfloat16 = rounding

    return call


def of(cls, **options):
    return lambda params: cls(params, **options).step


def compiled(build):
    return lambda params: torch.compile(build(params))


OTHER, STOCK = "pytorch_optimizer", "torch"
ROWS = {
    "adamw": (
        ADAMW,
        {"fused": of(torch.optim.AdamW, fused=True), "compiled": compiled(of(torch.optim.AdamW))},
    ),
    "adamw without the check": (ADAMW | UNCHECKED, {"fused": of(torch.optim.AdamW, fused=True)}),
    "lamb": (LAMB, {OTHER: of(pytorch_optimizer.Lamb, weight_decay=0.01)}),
    "novograd": ("novograd", {OTHER: of(pytorch_optimizer.NovoGrad)}),
    "adafactor": (
        "adafactor",
        dict(zip(("foreach", STOCK), fastest(torch.optim.Adafactor), strict=True))
        | {"compiled": compiled(of(torch.optim.Adafactor))},
    ),
    "sm3": ("sm3", {OTHER: of(pytorch_optimizer.SM3, momentum=0.9)}),
    "centralize": (
        ADAMW | {"centralize": True},
        {OTHER: centralized_adamw, "compiled": compiled(centralized_adamw)},
    ),
    "adaptive_clip": (
        ADAMW | {"adaptive_clip": True},
        {OTHER: clipped_adamw, "compiled": compiled(clipped_adamw)},
    ),
    "a user's rule with row sums": (
        "by_rows",
        {"by hand": by_rows_by_hand, "compiled": compiled(by_rows_by_hand)},
    ),
    "a user's rule without the check": (
        {"name": "by_rows"} | UNCHECKED,
        {"compiled": compiled(by_rows_by_hand)},
    ),
    "muon": ("muon", {STOCK: muon_in_float32}),
    "muon in bfloat16": (HALF_MUON, {STOCK: stock_muon}),
    "soap": ("soap", {OTHER: of(pytorch_optimizer.SOAP)}),
}
WHOLE_MATRICES = ("muon", "muon in bfloat16", "soap")
"""The peers take a fused q, k, v as one matrix. For equal work, these rows do too."""


def encoder(width, layers):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(width, 4, 4 * width)
    model = torch.nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
    for param in model.parameters():
        param.grad = 0.02 * torch.randn_like(param)
    return model


def lbfgs(size):
    """With a full history, of 100 pairs on the small model and of 10 on the large."""
    shapes = [tuple(param.shape) for param in encoder(*size).parameters()]
    times = interleaved(
        lbfgs_steps(shapes, history_size=100 if size[0] < 512 else 10), 3.0, burst=1
    )
    return f"{times['ours'] * 1e6:,.0f} µs", "", f"{STOCK} {times['peer'] / times['ours']:.2f}"


def cells(name, size):
    """Our time, its ratio to our AdamW's, and the ratio of each peer's to ours."""
    if name == "lbfgs":
        return lbfgs(size)
    spec, peers = ROWS[name]
    if name in WHOLE_MATRICES:
        spec = optiframe.Spec(spec).to_dict() | {"tensors": "as_stored"}
    steps = {
        x: optiframe.to_torch(each, encoder(*size)).step for x, each in ((0, spec), (1, ADAMW))
    }
    steps |= {label: build([*encoder(*size).parameters()]) for label, build in peers.items()}
    calls = 10 if name == "soap" else 1  # So that each call holds one of its refreshes.
    steps = {label: functools.partial(repeated, step, calls) for label, step in steps.items()}
    times = interleaved(steps, 3.0, burst=1 if name in WHOLE_MATRICES else BURST)
    against = ", ".join(f"{label} {times[label] / times[0]:.2f}" for label in peers)
    torch.compiler.reset()
    return f"{times[0] / calls * 1e6:,.0f} µs", f"{times[0] / times[1]:.2f}", against


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)  # torch.compile reports each break in its graph.
    names = [name for name in [*ROWS, "lbfgs"] if name.startswith(tuple(sys.argv[1:]) or "")]
    for label, size in ENCODERS.items():
        header = [label, "our time", "over our AdamW's", "a peer's time over ours"]
        print_table(header, ((name, *cells(name, size)) for name in names))
