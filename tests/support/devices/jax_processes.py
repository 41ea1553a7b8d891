"""Processes that share one mesh over loopback, with one device each.

Each stage goes on from the orbax checkpoint of the one before, which had another count.
"""

import collections
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax import P
from jax.sharding import NamedSharding

import optiframe
from optiframe_jax.step import sharding
from support import devices
from support.devices.jax_owners import AUTO, alike, assert_close, drawn, mesh_of
from support.scanning import stepper

LAYOUT = (
    alike(3, (8, 12), P("a")) | alike(1, (5, 8), P(None, "a"), "odd") | alike(1, (3, 5), P(), "z")
)
SPEC = devices.SPECS["muon"] | {
    "groups": [
        {"match": "odd*", "rule": {"name": "soap", "precondition_frequency": 2, "eps": 1e-4}}
    ]
}
STAGES = range(1, 4), range(4, 6)
PRODUCTS = collections.Counter()


@optiframe.register_rule("counting")
class Counting(optiframe.Rule, frozen=True):
    """Its process counts each matrix that it multiplies."""

    def update(self, xp, p, g, s, k):
        def noted(gram):
            PRODUCTS[gram.shape] += 1
            return gram

        gram = g @ g.T
        if xp.lib is not np:
            gram = jax.pure_callback(noted, jax.ShapeDtypeStruct(gram.shape, gram.dtype), gram)
        return -k["lr"] * gram @ g, {}


def spread(mesh, spec, x):
    return jax.make_array_from_callback(
        x.shape, NamedSharding(mesh, spec), np.asarray(x).__getitem__
    )


def placed(mesh, layout, seed):
    pairs = drawn(layout, seed).items()
    return {name: {"kernel": spread(mesh, layout[name][1], x["kernel"])} for name, x in pairs}


def started(tx, mesh, layout):
    params = placed(mesh, layout, 0)
    return params, jax.tree.map(
        lambda x: x if x.committed else spread(mesh, P(), x), tx.init(params)
    )


def without_one(grads):
    return grads | {"layer1": {"kernel": None}}


def one_matrix_each(mesh):
    """No shape has a matrix for each process, and yet each process gets one."""
    layout = alike(2, (8, 4), P("a")) | alike(1, (4, 8), P("a"), "b") | alike(1, (5, 5), P(), "c")
    tx = optiframe.to_optax("counting")
    jax.block_until_ready(jax.jit(stepper(tx))(started(tx, mesh, layout), placed(mesh, layout, 1)))
    assert PRODUCTS.total() == 1, PRODUCTS


def train(mesh, stage):
    tx, reference = optiframe.to_optax(SPEC), optiframe.Optimizer(SPEC, drawn(LAYOUT, 0))
    carry, step = started(tx, mesh, LAYOUT), jax.jit(stepper(tx))
    with ocp.StandardCheckpointer() as checkpoints:
        if stage:
            carry = checkpoints.restore(Path(f"stage{stage - 1}").absolute(), carry)
        for call in STAGES[stage]:
            carry, _ = step(carry, without_one(placed(mesh, LAYOUT, call)))
        checkpoints.save(Path(f"stage{stage}").absolute(), carry)
    for call in range(1, STAGES[stage].stop):
        reference.step(without_one(drawn(LAYOUT, call)))
    assert_close(
        jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, P()))(carry[0]), reference.params
    )


def rank_main(count, stage, port, rank):
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, count, rank, coordinator_bind_address=address)
    if count == 4:
        one_matrix_each(mesh_of(AUTO, count))
    with mock.patch.object(sharding, "_LEAST_SHARDED", 0):  # SOAP's squares are saved in shards.
        train(mesh_of(AUTO, count), stage)


def launch(count, stage):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", __spec__.name, *map(str, (count, stage, port))]
    ranks = [subprocess.Popen([*command, str(rank)]) for rank in range(count)]
    try:
        assert not any(rank.wait(300) for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    if sys.argv[1:]:
        rank_main(*map(int, sys.argv[1:]))
    else:
        launch(4, 0)
        launch(2, 1)
