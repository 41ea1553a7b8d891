"""optiframe against torch.optim on the CPU."""

import functools
import itertools
import random
import subprocess
import sys

import torch
from timing import LEGEND, cell, interleaved, print_table
from workloads import ADAMW, CHAIN, MODELS, SECONDS, arrays, unchecked

import optiframe

RULES = {
    "sgd, momentum": (torch.optim.SGD, {"name": "sgd", "momentum": 0.9}, True),
    "adam": (torch.optim.Adam, {"name": "adam"}, True),
    "adagrad": (torch.optim.Adagrad, {"name": "adagrad"}, True),
    "adamax": (torch.optim.Adamax, {"name": "adamax"}, False),
    "nadam": (torch.optim.NAdam, {"name": "nadam"}, False),
    "radam": (torch.optim.RAdam, {"name": "radam"}, False),
    "adadelta": (torch.optim.Adadelta, {"name": "adadelta"}, False),
    "rmsprop": (torch.optim.RMSprop, {"name": "rmsprop"}, False),
}


def parameters(shapes, device="cpu", dtype=torch.float32):
    tensor = functools.partial(torch.tensor, device=device, dtype=dtype)
    params = [torch.nn.Parameter(tensor(x)) for x in arrays(shapes, 0)]
    for param, grad in zip(params, arrays(shapes, 1), strict=True):
        param.grad = tensor(grad)
    return params


def ours(spec, params):
    return optiframe.to_torch(spec, params).step


def stock_chain(params):
    optimizer = torch.optim.AdamW(params, fused=True)
    slow, average = ([p.detach().clone() for p in params] for _ in range(2))
    counter = itertools.count(1)

    @torch.no_grad()
    def step():
        torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        optimizer.step()
        if next(counter) % 6 == 0:
            torch._foreach_lerp_(slow, params, 0.5)
            torch._foreach_copy_(params, slow)
        torch._foreach_lerp_(average, params, 0.01)

    return step


def stock_muon(params):
    muon = torch.optim.Muon([p for p in params if p.ndim == 2], adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW([p for p in params if p.ndim != 2], weight_decay=0.1, fused=True)
    return lambda: (muon.step(), adamw.step())


def compare(spec, make_peers):
    """For each model: a cell, against the best peer."""
    for size, shapes in MODELS.items():
        peers = make_peers(shapes)
        mine = {"ours": spec, "unchecked": unchecked(spec)}
        mine = {name: ours(each, parameters(shapes)) for name, each in mine.items()}
        times = interleaved(mine | peers, SECONDS[size])
        best = min(times[name] for name in peers)
        yield cell(best, times)


def stock_modes(cls, spec, has_fused):
    options = {key: value for key, value in spec.items() if key != "name"}
    modes = [{"fused": True}] if has_fused else [{"foreach": True}, {"foreach": False}]
    return lambda shapes: {str(m): cls(parameters(shapes), **options, **m).step for m in modes}


def ratios():
    yield "AdamW", "fused", *compare(ADAMW, stock_modes(torch.optim.AdamW, {}, True))
    yield (
        "chain",
        "fused + foreach",
        *compare(CHAIN, lambda s: {"stock": stock_chain(parameters(s))}),
    )
    for label, (cls, spec, has_fused) in RULES.items():
        cells = compare(spec, stock_modes(cls, spec, has_fused))
        yield label, "fused" if has_fused else "its fastest mode", *cells


def cycling(build):
    """300 groups, whose rate and momentum OneCycleLR has changed before each step."""
    optimizer = build([{"params": [param]} for param in parameters([(32, 32)] * 300)])
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, 10**6)
    return lambda: (optimizer.step(), scheduler.step())


def routed(build):
    """1,000 tensors, of which another half has gradients in each step, as experts do."""
    params = parameters([(32, 32)] * 1000)
    optimizer, grads, rng = build(params), [p.grad for p in params], random.Random(0)
    patterns = itertools.cycle([[rng.choice([g, None]) for g in grads] for _ in range(997)])

    def step():
        for param, grad in zip(params, next(patterns), strict=True):
            param.grad = grad
        optimizer.step()

    return step


def changing():
    builders = {
        "ours": functools.partial(optiframe.to_torch, ADAMW),
        "unchecked": functools.partial(optiframe.to_torch, unchecked(ADAMW)),
        "default": torch.optim.AdamW,
        "fused": functools.partial(torch.optim.AdamW, fused=True),
    }
    runs = {"300 groups under OneCycleLR": cycling, "1,000 tensors, half without gradients": routed}
    for label, run in runs.items():
        times = interleaved({name: run(build) for name, build in builders.items()}, 6.0)
        yield label, cell(times["default"], times), cell(times["fused"], times)


def print_bandwidth(title, shapes, steps, device="cpu", wait=lambda: None):
    """`steps` has, by name, a step of that model and the bytes it moves per parameter."""
    count = sum(torch.Size(shape).numel() for shape in shapes)
    a, b = (torch.ones(2 * count, device=device) for _ in range(2))
    steps = {"a += b": (lambda: a.add_(b), 24)} | steps
    times = interleaved({name: step for name, (step, _) in steps.items()}, 6.0, wait)
    rows = [(name, f"{size:.0f}", count * size / times[name]) for name, (_, size) in steps.items()]
    print_table(
        [title, "bytes per parameter", "GB/s", "beside a += b"],
        ((*row, f"{rate / 1e9:.0f}", f"{rate / rows[0][-1]:.0%}") for *row, rate in rows),
    )


def traffic(shapes, device="cpu"):
    # Reads plus writes. The norm or the check reads the gradient a second time, and lookahead
    # touches its copy every sixth step.
    params = functools.partial(parameters, shapes, device)
    return {
        "AdamW": (ours(ADAMW, params()), 32),
        "chain": (ours(CHAIN, params()), 40 + 8 / 6),
        "torch's fused AdamW": (torch.optim.AdamW(params(), fused=True).step, 28),
    }


def scaling():
    medium = MODELS["medium"]
    models = {
        "medium": medium,
        "10 times the tensors": medium * 10,
        "10 times the size": [(10 * shape[0], *shape[1:]) for shape in medium],
    }
    times = interleaved({name: ours(ADAMW, parameters(x)) for name, x in models.items()}, 2.0)
    for name, shapes in models.items():
        yield name, f"{times[name] * 1e9 / sum(torch.Size(s).numel() for s in shapes):.2f}"


def first_step():
    code = (
        "import time, torch_cpu as b; step = b.ours(b.CHAIN, b.parameters(b.MODELS['medium']));"
        "t = time.perf_counter(); step(); print(f'{time.perf_counter() - t:.2f}')"
    )
    return subprocess.check_output([sys.executable, "-c", code], cwd=sys.path[0], text=True).strip()


def main():
    print(LEGEND)
    print_table(["torch", "against", *MODELS], ratios())
    print_table(["AdamW in a run that changes", "torch's default", "fused"], changing())
    print_bandwidth("large model, float32", MODELS["large"], traffic(MODELS["large"]))
    print_table(["AdamW", "ns per parameter"], scaling())
    print(f"\nFirst step of the chain in a new process, compilation included: {first_step()} s")


if __name__ == "__main__":
    main()
