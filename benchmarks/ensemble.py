"""Approximator and Ensemble against hand-written loops over each framework's own Adam.

Every candidate trains 17-64-64-1 perceptrons for one shuffled epoch per call. Ours runs with its
defaults, so it also checks the data and each gradient for NaN. Name frameworks to run only those.
"""

import sys

import numpy as np
from timing import interleaved, print_table

import optiframe

BATCH, INPUTS, WIDTH, LR = 64, 17, 64, 1e-3
STEPS = {1: 64, 10: 16, 100: 4}
"""Batches per epoch, by the number of members."""
SECONDS = 3.0


def data(members):
    rows = np.random.default_rng(0).normal(size=(STEPS[members] * BATCH, INPUTS + 1)).astype("f")
    return rows[:, :-1].copy(), rows[:, -1:].copy()


def ours(make, members):
    options = {"optimizer": {"name": "adam", "lr": LR}, "batch_size": BATCH, "quiet": True}
    if members == 1:
        model = optiframe.Approximator(make, **options)
    else:
        model = optiframe.Ensemble(make, members, **options)
    x, y = data(members)
    return lambda: model.fit(x, y)


def epoch_of(steps, members, finish=lambda _: None):
    """A loop over members, each with its own shuffle and its own `step(x, y)`."""
    x, y = data(members)
    generator = np.random.default_rng(0)

    def epoch():
        for step in steps:
            for rows in generator.permutation(len(x)).reshape(-1, BATCH):
                result = step(x[rows], y[rows])
        finish(result)

    return epoch


def on_torch(members):
    import torch
    from torch import nn

    def make():
        hidden = [nn.Linear(INPUTS, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()]
        return nn.Sequential(*hidden, nn.Linear(WIDTH, 1))

    def stepper(fused):
        network = make()
        adam = torch.optim.Adam(network.parameters(), LR, fused=fused)

        def step(x, y):
            adam.zero_grad()
            nn.functional.mse_loss(network(torch.from_numpy(x)), torch.from_numpy(y)).backward()
            adam.step()

        return step

    def vmapped(fused):
        networks = [make() for _ in range(members)]
        stacked, _ = torch.func.stack_module_state(networks)
        stacked = {name: x.detach() for name, x in stacked.items()}
        for i, network in enumerate(networks):  # Views, so that no step has to stack them again.
            for name, param in network.named_parameters():
                param.data = stacked[name][i]
        adams = [torch.optim.Adam(n.parameters(), LR, fused=fused) for n in networks]
        template, (x, y) = make(), map(torch.from_numpy, data(members))

        def loss(params, x, y):
            return nn.functional.mse_loss(torch.func.functional_call(template, params, x), y)

        gradients = torch.vmap(torch.func.grad(loss))

        def epoch():
            for rows in torch.rand(members, len(x)).argsort(1).split(BATCH, 1):
                grads = [g.contiguous() for g in gradients(stacked, x[rows], y[rows]).values()]
                for i, adam in enumerate(adams):
                    for param, grad in zip(adam.param_groups[0]["params"], grads, strict=True):
                        param.grad = grad[i]
                    adam.step()

        return epoch

    candidates = {"ours": ours(make, members)}
    for fused, suffix in ((None, ""), (True, ", fused Adam")):
        candidates["loop" + suffix] = epoch_of([stepper(fused) for _ in range(members)], members)
        if members > 1:
            candidates["vmap" + suffix] = vmapped(fused)
    return candidates


def on_keras(members):
    import keras
    import tensorflow as tf

    def make():
        hidden = [keras.layers.Dense(WIDTH, "relu") for _ in range(2)]
        return keras.Sequential([keras.Input((INPUTS,)), *hidden, keras.layers.Dense(1)])

    def stepper():
        network, adam = make(), keras.optimizers.Adam(LR)
        adam.build(network.trainable_variables)

        @tf.function(jit_compile=True, autograph=False)
        def step(x, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((network(x, training=True) - y) ** 2)
            adam.apply(tape.gradient(loss, network.trainable_variables))
            return loss

        return step

    # Each member would compile for a second, so ten take turns. That can only help the loop.
    steps = [stepper() for _ in range(min(members, 10))] * max(members // 10, 1)
    return {"ours": ours(make, members), "loop": epoch_of(steps, members)}


def on_jax(members):
    import jax
    import optax
    from flax import linen

    def make():
        hidden = [linen.Dense(WIDTH), linen.relu, linen.Dense(WIDTH), linen.relu]
        return linen.Sequential([*hidden, linen.Dense(1)])

    network, adam = make(), optax.adam(LR)

    def update(carry, x, y):
        params, state = carry
        loss, grads = jax.value_and_grad(lambda p: ((network.apply(p, x) - y) ** 2).mean())(params)
        updates, state = adam.update(grads, state)
        return (optax.apply_updates(params, updates), state), loss

    compiled = jax.jit(update, donate_argnums=0)

    def stepper(seed):
        params = network.init(jax.random.key(seed), np.zeros((1, INPUTS), "f"))
        carry = (params, adam.init(params))

        def step(x, y):
            nonlocal carry
            carry, loss = compiled(carry, x, y)
            return loss

        return step

    steps = [stepper(seed) for seed in range(members)]
    return {"ours": ours(make, members), "loop": epoch_of(steps, members, jax.block_until_ready)}


FRAMEWORKS = {"torch": on_torch, "keras": on_keras, "jax": on_jax}


def rows(names):
    for name in names:
        for members, steps in STEPS.items():
            times = interleaved(FRAMEWORKS[name](members), SECONDS)
            own = times.pop("ours")
            ratios = "; ".join(f"{peer}: {time / own:.2f}" for peer, time in times.items())
            yield name, members, f"{own / steps * 1e6:,.0f} µs", ratios


def main(names=FRAMEWORKS):
    header = ["Framework", "Members", "Our step", "Times as fast as"]
    print_table(header, rows(names))


if __name__ == "__main__":
    main(sys.argv[1:] or FRAMEWORKS)
