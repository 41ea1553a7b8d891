"""Runs that a release saved of models whose roles and layouts are others today.

The files in `tests/data/release-1/roles` come from commit 1c0c351, and are in state format 1.
Commit f617c4d loaded them, trained on, and saved those in `tests/data/release-2/roles`, in format
2. Neither is recorded again. `python -m support.earlier_roles 1`, or `2`, records with the
optiframe that it imports.
"""

import importlib
import sys

import numpy as np

import optiframe
from optiframe import checkpoint
from support import networks, release

FOLDER = release.FOLDER / "roles"
SECOND_FOLDER = release.SECOND_FOLDER / "roles"
BETWEEN = 2
"""Of the calls after the first release saved, those before the second saved again."""
SHAPES = {
    "body": {"pos_embed": (5, 3)},
    "experts": {"kernel": (2, 3, 4), "bias": (2, 4)},
    "head": {"kernel": (4, 2), "bias": (2,)},
}
DECAY = {"value": 0.1, "mode": "decoupled", "exclude": ["embedding", "bias", "norm"]}
MUON = {"name": "muon", "lr": 0.05, "weight_decay": DECAY, "moving_average": True}
"""The table has other slots today."""
FACTORED = {"name": "adafactor", "lr": 0.05, "moving_average": True}
"""The factors have other shapes."""
GROUPED = MUON | {"groups": [{"match": "embedding", "rule": "nadam"}]}
"""There is a further cohort, whose rule carries a scalar."""


def torch_network():
    import torch
    from torch import nn

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.pos_embed = nn.Parameter(torch.zeros(2, 3))
            self.experts = nn.ParameterDict({"weight": torch.zeros(2, 4, 3)})
            self.attention = nn.MultiheadAttention(4, 2)
            self.head = nn.Linear(4, 2)

        def forward(self, x):
            tokens = torch.einsum("bei,eoi->ebo", x[:, None] + self.pos_embed, self.experts.weight)
            return self.head(self.attention(tokens, tokens, tokens)[0][0])

    network = Network().double()
    for number, param in enumerate(network.parameters()):
        param.data = (torch.arange(param.numel()) ** 2 + number).double().cos().view_as(param) / 2
    return network


class OfModule:
    def start(self):
        model = torch_network()
        return model, optiframe.to_torch(self.spec, model)


class TorchPickle(release.Torch):
    def save(self, run, path):
        from torch import nn

        model, optimizer = run  # A pickle cannot name the model's class.
        super().save((nn.ParameterList(model.parameters()), optimizer), path)


class TorchStateDict(OfModule, release.TorchStateDict):
    pass


class TorchPortable(OfModule, release.TorchPortable):
    pass


class TorchDistributed(OfModule, release.TorchDistributed):
    pass


class KerasModel(release.KerasModel):
    def start(self):
        keras = self.keras()
        heads = keras.layers.EinsumDense("ab,bcd->acd", (2, 4), bias_axes="cd", name="q_proj")
        layers = [heads, keras.layers.Flatten(), keras.layers.Dense(2, name="head")]
        model = keras.Sequential([keras.Input((3,)), *layers], name="network")
        sizes = [(x.size, x.shape) for x in model.get_weights()]
        model.set_weights([np.cos(np.arange(n) ** 2).reshape(shape) for n, shape in sizes])
        model.compile(self.wrapped(optiframe.to_keras(self.spec, legacy=self.legacy)), "mse")
        return model

    def wrapped(self, optimizer):
        return optimizer


class KerasWeights(KerasModel, release.KerasWeights):
    pass


class KerasLossScale(KerasModel):
    train, result = release.KerasLossScale.train, release.KerasLossScale.result

    def wrapped(self, optimizer):
        return self.keras().optimizers.LossScaleOptimizer(optimizer)


class BuiltCheckpoint(release.TfCheckpoint):
    """The optimizer has its variables before the restore."""

    def start(self):
        run = super().start()
        run.optimizer.build(list(run.params.values()))
        return run


class OptaxPortable(release.Optax):
    def save(self, run, path):
        checkpoint.save(path, self.ours, run["params"], state=run["state"], params=True)

    def load(self, path):
        run = self.start()
        params, state = checkpoint.load(path, self.ours, run["params"], state=run["state"])
        return {"params": params, "state": state}

    def start(self):
        run = super().start()
        self.tx = self.ours
        return run | {"state": run["state"][1]}


class NnxOrbax(release.NnxOrbax):
    def model(self):
        import jax.numpy as jnp
        from flax import nnx

        model = nnx.Dict()
        for name, x in release.start_values((), SHAPES).items():
            layer, leaf = name.split("/")
            if layer not in model:
                model[layer] = nnx.Dict()
            model[layer][leaf] = nnx.Param(jnp.asarray(x))
        return model


class ApproximatorFile(release.EnsembleFile):
    def start(self):
        return optiframe.Approximator(torch_network, optimizer=self.spec, batch_size=4, seed=1)

    def load(self, path):
        model = self.start()
        model.fit(*networks.data(12), n_epochs=1)
        model.load(path)
        return model


class EnsembleFile(release.EnsembleFile):
    def start(self):
        def make(seed):
            network = torch_network()
            network.pos_embed.data += seed % 7 / 10
            return network

        options = {"optimizer": self.spec, "batch_size": 4, "seed": 1, "input_shape": (3,)}
        return optiframe.Ensemble(make, 2, **options)


class Transformer(release.Transformer):
    """A user's network, since the built-in one has the roles that it always had."""

    needs, own_network, tolerance = "torch", True, 1e-5

    def network(self):
        import torch
        from torch import nn

        class Policy(nn.Module):
            def __init__(self, config):
                super().__init__()
                self.pos_embed = nn.Parameter(torch.zeros(config.context_size, 4))
                self.head = nn.Linear(4, config.action_size)

            def forward(self, inputs):
                return self.head(inputs["observations"] + self.pos_embed)

        return Policy


def _of_tree(kind, spec, **attributes):
    return kind(spec, shapes=SHAPES, tolerance=1e-9, **attributes)


RUNS = {
    "portable.safetensors": _of_tree(release.Portable, MUON),
    "portable-factored.safetensors": _of_tree(release.Portable, FACTORED, members=2),
    "portable-torch.safetensors": TorchPortable(FACTORED, tolerance=1e-9),
    "portable-optax.safetensors": _of_tree(OptaxPortable, GROUPED),
    "optimizer-numpy.pickle": _of_tree(release.Common, MUON),
    "optimizer-torch.pickle": _of_tree(release.Common, MUON, needs="torch"),
    "torch.pt": TorchStateDict(MUON, tolerance=1e-9),
    "torch-factored.pt": TorchStateDict(FACTORED, tolerance=1e-9),
    "torch-distributed": TorchDistributed(MUON, tolerance=1e-9),
    "keras3.keras": KerasModel(FACTORED),
    "keras3-loss-scale.keras": KerasLossScale(FACTORED),
    "keras2.h5": KerasModel(FACTORED, legacy=True),
    "keras3-checkpoint": _of_tree(release.TfCheckpoint, GROUPED),
    "keras3-built-checkpoint": _of_tree(BuiltCheckpoint, GROUPED),
    "keras2-checkpoint": _of_tree(release.TfCheckpoint, GROUPED, legacy=True),
    "keras2-built-checkpoint": _of_tree(BuiltCheckpoint, FACTORED, legacy=True),
    "optax.pickle": _of_tree(release.Optax, MUON),
    "optax.msgpack": _of_tree(release.FlaxBytes, MUON),
    "optax-factored.msgpack": _of_tree(release.FlaxBytes, FACTORED),
    "optax-orbax": _of_tree(release.Orbax, GROUPED),
    "nnx-orbax": _of_tree(NnxOrbax, FACTORED),
    "approximator.safetensors": ApproximatorFile(MUON | {"eps": 1e-3}, tolerance=1e-7),
    "ensemble.safetensors": EnsembleFile(FACTORED, tolerance=1e-7),
    "transformer.safetensors": Transformer(release.SGD | {"weight_decay": DECAY}),
}
SAVED_AGAIN = {name: (name, case) for name, case in RUNS.items()} | {
    "torch.pickle": ("torch.pt", TorchPickle(tolerance=1e-9)),
    "keras3.weights.h5": ("keras3.keras", KerasWeights(FACTORED)),
    "keras2.keras": ("keras2.h5", RUNS["keras2.h5"]),
    "approximator.pickle": ("approximator.safetensors", release.ApproximatorPickle(tolerance=1e-7)),
}
"""For each file of the second release, the first release's run that it continues, and its case."""

precision = release.precision


def results():
    return release.results(FOLDER)


def record_first():
    FOLDER.mkdir(exist_ok=True)
    ends = {name: release.recorded(case, FOLDER / name) for name, case in RUNS.items()}
    release.write_json(FOLDER / "results.json", ends)


def record_second(names=SAVED_AGAIN):
    """The second release ends where the first did, so the first's results serve for both."""
    SECOND_FOLDER.mkdir(parents=True, exist_ok=True)
    for name in names:
        source, case = SAVED_AGAIN[name]
        first = RUNS[source]
        with precision(case):
            run = first.load(FOLDER / source)
            first.train(run, BETWEEN)
            case.save(run, SECOND_FOLDER / name)
            first.train(run, release.AFTER - BETWEEN)
            end = first.result(run)
        np.testing.assert_allclose(end, results()[source], rtol=0, atol=case.tolerance)


if __name__ == "__main__":
    module = importlib.import_module("support.earlier_roles")  # Pickles name that module.
    {"1": module.record_first, "2": module.record_second}[sys.argv[1]]()
