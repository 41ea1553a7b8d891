"""optiframe against torch.optim on a GPU. torch has no LAMB, so that peer is written here."""

import functools
import itertools

import torch
from timing import LEGEND, cell, interleaved, print_table
from torch_cpu import ours, parameters, print_bandwidth, stock_chain, stock_muon, traffic
from workloads import ADAMW, CHAIN, GPU_MODELS, HALF_MUON, LAMB, SECONDS, unchecked


def stock_adamw(params, **mode):
    return torch.optim.AdamW(params, ADAMW["lr"], weight_decay=ADAMW["weight_decay"], **mode).step


def foreach_lamb(params):
    grads, counter = [p.grad for p in params], itertools.count(1)
    means, squares = ([torch.zeros_like(p) for p in params] for _ in range(2))

    @torch.no_grad()
    def step():
        count = next(counter)
        torch._foreach_lerp_(means, grads, 0.1)
        torch._foreach_mul_(squares, 0.999)
        torch._foreach_addcmul_(squares, grads, grads, 0.001)
        roots = torch._foreach_div(squares, 1 - 0.999**count)
        torch._foreach_sqrt_(roots)
        torch._foreach_add_(roots, 1e-6)
        updates = torch._foreach_mul(params, LAMB["weight_decay"])
        torch._foreach_addcdiv_(updates, means, roots, 1 / (1 - 0.9**count))
        a, b = (torch.stack(torch._foreach_norm(x)) for x in (params, updates))
        torch._foreach_mul_(updates, torch.where((a > 0) & (b > 0), a / b, 1.0).unbind())
        torch._foreach_add_(params, updates, alpha=-LAMB["lr"])

    return step


def foreach_adafactor(params):
    return torch.optim.Adafactor(params, foreach=True).step


def replayed(step):
    """The step as a CUDA graph, which leaves out Python's share of the time."""
    step(), step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay


FUSED = functools.partial(stock_adamw, fused=True)
ROWS = [
    ("AdamW", "fused", ADAMW, FUSED, torch.float32),
    ("AdamW", "foreach", ADAMW, functools.partial(stock_adamw, foreach=True), torch.float32),
    ("AdamW in bfloat16", "fused", ADAMW, FUSED, torch.bfloat16),
    ("chain", "fused + foreach", CHAIN, stock_chain, torch.float32),
    ("LAMB", "foreach", LAMB, foreach_lamb, torch.float32),
    ("Adafactor", "foreach", {"name": "adafactor"}, foreach_adafactor, torch.float32),
    ("Muon in bfloat16", "torch's", HALF_MUON, stock_muon, torch.float32),
]


def compare(spec, peer, dtype):
    for size, shapes in GPU_MODELS.items():
        params = functools.partial(parameters, shapes, "cuda", dtype)
        steps = {"ours": ours(spec, params()), "unchecked": ours(unchecked(spec), params())}
        times = interleaved(steps | {"peer": peer(params())}, SECONDS[size], torch.cuda.synchronize)
        yield cell(times["peer"], times)


def in_graphs():
    """Without Python, as the ratio to torch's fused AdamW, which is captured too."""
    stages = {x: ADAMW | {x: {"bare_outputs": "first"}} for x in ("centralize", "adaptive_clip")}
    rules = {x: {"name": x} for x in ("lamb", "novograd", "adafactor", "sm3", "prodigy")}
    specs, columns = {"AdamW": ADAMW, "AdamW, unchecked": unchecked(ADAMW)} | rules | stages, []
    for size, shapes in GPU_MODELS.items():
        params = functools.partial(parameters, shapes, "cuda")
        steps = {name: ours(spec, params()) for name, spec in specs.items()}
        steps["peer"] = stock_adamw(params(), fused=True, capturable=True)
        graphs = {name: replayed(step) for name, step in steps.items()}
        times = interleaved(graphs, SECONDS[size], torch.cuda.synchronize)
        columns.append([f"{times['peer'] / times[x]:.2f}, {times[x] * 1e6:,.0f} µs" for x in specs])
    return zip(specs, *columns, strict=True)


def main():
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}. {LEGEND}")
    rows = ((label, against, *compare(*rest)) for label, against, *rest in ROWS)
    print_table(["torch on a GPU", "against", *GPU_MODELS], rows)
    print_table(["in a CUDA graph, against fused AdamW", *GPU_MODELS], in_graphs())
    shapes = GPU_MODELS["GPT-2 small"]
    print_bandwidth("GPT-2 small", shapes, traffic(shapes, "cuda"), "cuda", torch.cuda.synchronize)


if __name__ == "__main__":
    main()
