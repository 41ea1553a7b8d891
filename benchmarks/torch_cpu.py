"""optiframe against torch.optim on the CPU."""

import itertools
import subprocess
import sys

import torch
from timing import cell, interleaved, print_table
from workloads import ADAMW, CHAIN, MODELS, SECONDS, arrays, checked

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


def parameters(shapes):
    params = [torch.nn.Parameter(torch.tensor(x)) for x in arrays(shapes, 0)]
    for param, grad in zip(params, arrays(shapes, 1), strict=True):
        param.grad = torch.tensor(grad)
    return params


def ours(spec, shapes):
    return optiframe.to_torch(spec, parameters(shapes)).step


def stock_chain(shapes):
    params = parameters(shapes)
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


def compare(spec, make_peers):
    """For each model: the ratio to the best peer, our time, and the ratio with the check on."""
    for size, shapes in MODELS.items():
        peers = make_peers(shapes)
        mine = {"ours": ours(spec, shapes), "checked": ours(checked(spec), shapes)}
        times = interleaved(mine | peers, SECONDS[size])
        best = min(times[name] for name in peers)
        yield cell(best, times)


def stock_modes(cls, spec, has_fused):
    options = {key: value for key, value in spec.items() if key != "name"}
    modes = [{"fused": True}] if has_fused else [{"foreach": True}, {"foreach": False}]
    return lambda shapes: {str(m): cls(parameters(shapes), **options, **m).step for m in modes}


def ratios():
    yield "AdamW", "fused", *compare(ADAMW, stock_modes(torch.optim.AdamW, {}, True))
    yield "chain", "fused + foreach", *compare(CHAIN, lambda s: {"stock": stock_chain(s)})
    for label, (cls, spec, has_fused) in RULES.items():
        cells = compare(spec | {"on_nonfinite": "ignore"}, stock_modes(cls, spec, has_fused))
        yield label, "fused" if has_fused else "its fastest mode", *cells


def bandwidth():
    shapes = MODELS["large"]
    count = sum(torch.Size(shape).numel() for shape in shapes)
    a, b = torch.ones(2 * count), torch.ones(2 * count)
    candidates = {
        "a += b": lambda: a.add_(b),
        "AdamW": ours(ADAMW, shapes),
        "chain": ours(CHAIN, shapes),
    }
    # Reads plus writes of float32 per parameter; lookahead touches its copy every sixth step.
    accesses = {"a += b": 6, "AdamW": 7, "chain": 10 + 2 / 6}
    for name, seconds in interleaved(candidates, 3.0).items():
        yield name, f"{4 * count * accesses[name] / seconds / 1e9:.0f}"


def scaling():
    medium = MODELS["medium"]
    models = {
        "medium": medium,
        "10 times the tensors": medium * 10,
        "10 times the size": [(10 * shape[0], *shape[1:]) for shape in medium],
    }
    times = interleaved({name: ours(ADAMW, shapes) for name, shapes in models.items()}, 2.0)
    for name, shapes in models.items():
        yield name, f"{times[name] * 1e9 / sum(torch.Size(s).numel() for s in shapes):.2f}"


def first_step():
    code = (
        "import time, torch_cpu as b; step = b.ours(b.CHAIN, b.MODELS['medium']);"
        "t = time.perf_counter(); step(); print(f'{time.perf_counter() - t:.2f}')"
    )
    return subprocess.check_output([sys.executable, "-c", code], cwd=sys.path[0], text=True).strip()


def main():
    print("Cells: the peer's time over ours (with the default non-finite check), our time.")
    print_table(["torch", "against", *MODELS], ratios())
    print_table(["large model", "GB/s"], bandwidth())
    print_table(["AdamW", "ns per parameter"], scaling())
    print(f"\nFirst step of the chain in a new process, compilation included: {first_step()} s")


if __name__ == "__main__":
    main()
