"""The less common rules and the further stages, each beside its library's own."""

import warnings

import optax
import prodigyopt
import pytorch_optimizer
import torch
from jax_cpu import plain
from new_rules import SIZES, compare, fastest, ours_on_jax, ours_on_torch
from timing import LEGEND, interleaved, print_table
from torch_cpu import parameters
from workloads import ADAMW, MODELS

import optiframe


def clipped_adamw(params):
    step = torch.optim.AdamW(params, fused=True).step

    @torch.no_grad()
    def call():
        for p in params:
            p.grad = pytorch_optimizer.agc(p, p.grad)
        step()

    return call


AGC = {"adaptive_clip": {"bare_outputs": "last"}}
TORCH = [
    ("asgd", "torch", {"name": "asgd"}, fastest(torch.optim.ASGD)),
    ("rprop", "torch", {"name": "rprop"}, fastest(torch.optim.Rprop)),
    ("prodigy", "prodigyopt", {"name": "prodigy"}, [lambda p: prodigyopt.Prodigy(p).step]),
    (
        "cautious lion",
        "pytorch_optimizer",
        {"name": "lion", "cautious": True},
        [lambda p: pytorch_optimizer.Lion(p, cautious=True).step],
    ),
    (
        "adaptive_clip",
        "pytorch_optimizer, fused AdamW",
        ADAMW | {"adaptive_clip": {"bare_outputs": "first"}},
        [clipped_adamw],
    ),
]
OPTAX_RULES = [
    *("adabelief", "yogi", "novograd", "adan", "lars", "fromage", "sm3", "sign_sgd", "signum"),
    *("noisy_sgd", "optimistic_gradient_descent", "optimistic_adam_v2", "rprop"),
    *("adopt", "prodigy"),
]


def on_optax():
    for name in OPTAX_RULES:
        make = getattr(optax, name, None) or getattr(optax.contrib, name)
        yield name, {"dialect": "optax", "name": name, "learning_rate": 1e-3}, make(1e-3)
    adamw, centralize = optax.adamw(1e-3, weight_decay=0.01), {"bare_outputs": "first"}
    yield "adaptive_clip", ADAMW | AGC, optax.chain(optax.adaptive_grad_clip(0.01), adamw)
    yield "centralize", ADAMW | {"centralize": centralize}, optax.chain(optax.centralize(), adamw)
    clip = optax.clip_by_global_norm(0.1)
    yield "clip_update", ADAMW | {"clip_update": 0.1}, optax.chain(adamw, clip)


def lbfgs_steps(shapes, **options):
    """Our step and torch's, with full histories, on a loss that costs little beside them."""

    def build(make):
        torch.manual_seed(0)
        params = parameters(shapes)
        optimizer, targets = make(params), [torch.randn_like(p) for p in params]

        def closure():
            optimizer.zero_grad()
            loss = sum(((p - x) ** 2 * x.exp()).sum() for p, x in zip(params, targets, strict=True))
            loss.backward()
            return loss

        def call():
            targets[:] = [x.roll(1) for x in targets]  # So that it never converges.
            optimizer.step(closure)

        return call, optimizer.state[params[0]] if isinstance(optimizer, torch.optim.LBFGS) else {}

    options = {"lr": 0.1, "history_size": 100} | options
    ours, _ = build(lambda p: optiframe.to_torch({"name": "lbfgs", **options}, p))
    peer, state = build(lambda p: torch.optim.LBFGS(p, **options))
    while len(state.get("old_stps", ())) < options["history_size"]:
        ours(), peer()
    return {"ours": ours, "peer": peer}


def lbfgs(shapes, **options):
    times = interleaved(lbfgs_steps(shapes, **options), 2)
    return f"{times['peer'] / times['ours']:.2f}, {times['ours'] * 1e6:,.0f} µs"


def rows():
    for name, peer, spec, builders in TORCH:
        cells = [
            compare(spec, ours_on_torch, [x(parameters(MODELS[size])) for x in builders], size)
            for size in SIZES
        ]
        yield name, "torch", peer, *cells
    yield "lbfgs", "torch", "torch", *(lbfgs(MODELS[size]) for size in SIZES)
    for name, spec, tx in on_optax():
        cells = [compare(spec, ours_on_jax, [plain(tx, MODELS[size])], size) for size in SIZES]
        yield name, "JAX", "optax", *cells


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "optax's noisy_sgd|Specifying a key")
    print(LEGEND)
    print_table(["rule or stage", "on", "against", *SIZES], rows())
