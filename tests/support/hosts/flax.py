# ruff: noqa: RUF012
import jax
import numpy as np
import optax
from flax import linen, nnx
from flax.training.train_state import TrainState
from orbax import checkpoint

import optiframe
from support.hosts import PureOutcome, flat

_RNG = np.random.default_rng(0)
X, Y = _RNG.normal(size=(16, 4)).astype("float32"), _RNG.normal(size=(16, 1)).astype("float32")


def outcome(tx, state, params):
    return PureOutcome(
        jax.tree.leaves(params),
        [tx],
        average=lambda: flat(jax.tree.leaves(tx.average(state, params))),
        metrics=lambda: [tx.metrics(state)],
    )


def save(folder, tree):
    with checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "orbax", tree)


def restore(folder, like):
    with checkpoint.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(folder / "orbax", like)


class Linen:
    STOCK = {"name": "adamw", "lr": 0.01, "weight_decay": 0.1}
    UPDATES = 16

    def transformation(self, spec):
        return optax.adamw(0.01, weight_decay=0.1) if spec is None else optiframe.to_optax(spec)

    def build(self, spec):
        model = linen.Sequential([linen.Dense(8), linen.LayerNorm(), linen.Dense(1)])
        params = model.init(jax.random.key(0), X)
        return TrainState.create(apply_fn=model.apply, params=params, tx=self.transformation(spec))

    def train(self, state):
        def step(state):
            grads = jax.grad(lambda p: ((state.apply_fn(p, X) - Y) ** 2).mean())(state.params)
            return state.apply_gradients(grads=grads)

        step = jax.jit(step, donate_argnums=0)
        for _ in range(8):
            state = step(state)
        return state

    def run(self, spec, folder=None):
        state = self.train(self.build(spec))
        if folder:
            save(folder, state)
        state = self.train(state)
        return outcome(state.tx, state.opt_state, state.params)

    def resume(self, spec, folder):
        state = self.train(restore(folder, self.build(spec)))
        return outcome(state.tx, state.opt_state, state.params)


class Nnx(Linen):
    def build(self, spec):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(
            nnx.Linear(4, 8, rngs=rngs), nnx.LayerNorm(8, rngs=rngs), nnx.Linear(8, 1, rngs=rngs)
        )
        return model, nnx.Optimizer(model, self.transformation(spec), wrt=nnx.Param)

    def train(self, model, optimizer):
        @nnx.jit
        def step(model, optimizer):
            optimizer.update(model, nnx.grad(lambda m: ((m(X) - Y) ** 2).mean())(model))

        for _ in range(8):
            step(model, optimizer)
        return outcome(optimizer.tx, optimizer.opt_state, nnx.state(model, nnx.Param))

    def run(self, spec, folder=None):
        pair = self.build(spec)
        self.train(*pair)
        if folder:
            save(folder, nnx.state(pair))
        return self.train(*pair)

    def resume(self, spec, folder):
        pair = self.build(spec)
        nnx.update(pair, restore(folder, nnx.state(pair)))
        return self.train(*pair)
