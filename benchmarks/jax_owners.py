"""A step's products, collectives and bytes for each device of a JAX mesh, with and without owners.

The figures are read from the compiled program, so the CPU's virtual devices give those of any
hardware that XLA partitions alike. Usage: jax_owners.py [devices]
"""

import collections
import contextlib
import math
import re
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import optax

import optiframe
from optiframe_jax.step import owners

_COLLECTIVES = ("all-to-all", "all-gather", "all-reduce", "reduce-scatter", "collective-permute")
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%(\S+) = (.*?) ([\w-]+)\((.*)$", re.MULTILINE)


def _sizes(text):
    return [int(x) for x in re.findall(r"\d+", text)]


def _bytes(kind):
    arrays = re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", kind)
    return sum(int(bits or 8) // 8 * math.prod(_sizes(shape)) for bits, shape in arrays)


def _sent(op, kind, rest, devices):
    """The bytes that one device sends, if reductions and gathers go round a ring."""
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", rest):
        devices = len(_sizes(listed[1]))
    elif tiled := re.search(r"replica_groups=\[\d+,(\d+)\]", rest):
        devices = int(tiled[1])
    elif named := re.search(r"replica_groups=mesh\[(.*?)\].*?\{(.*?)\}", rest):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", named[1]))
        devices = math.prod(int(sizes[axis]) for axis in re.findall(r"'(\w+)'", named[2]))
    factors = {"all-reduce": 2, "reduce-scatter": devices}
    share = 1 if op == "collective-permute" else factors.get(op, 1) * (devices - 1) / devices
    return share * _bytes(kind)


def counted(compiled, devices=1):
    """One device's `multiplications` in matrix products, its `bytes` sent, and each collective.

    Of a branch, the costlier side counts. So a device that skips an empty place does less.
    """
    found = re.findall(r"^(ENTRY )?%(\S+) .*?\{\n(.*?)^\}", compiled.as_text(), re.M | re.S)
    bodies = {"entry" if is_entry else name: body for is_entry, name, body in found}

    def count(computation):
        total, instructions = collections.Counter(), _INSTRUCTION.findall(bodies[computation])
        shapes = {name: re.search(r"\[(.*?)\]|$", kind)[0] for name, kind, *_ in instructions}
        for name, kind, op, rest in instructions:
            if op == "dot":
                left = _sizes(shapes[re.search(r"%([\w.-]+)", rest)[1]])
                axes = _sizes(re.search(r"lhs_contracting_dims=\{(.*?)\}", rest)[1])
                total["multiplications"] += math.prod(
                    _sizes(shapes[name]) + [left[x] for x in axes]
                )
            elif op in _COLLECTIVES:
                total.update({op: 1, "collectives": 1, "bytes": _sent(op, kind, rest, devices)})
            elif op in ("fusion", "call", "while", "conditional"):
                called = [x for x in re.findall(r"%([\w.-]+)", rest) if x in bodies]
                parts = [count(x) for x in called if x not in shapes]
                if op == "conditional":
                    parts = [max(parts, key=lambda x: (x["multiplications"], x["bytes"]))]
                trips = re.search(r'known_trip_count":\{"n":"(\d+)', rest)
                for part in parts:
                    total.update({k: x * int(trips[1] if trips else 1) for k, x in part.items()})
        return total

    return count("entry")


def without_owners():
    return mock.patch.object(owners, "may_have_matrix_calls", lambda cohort: False)


def compiled_step(spec, params, of_own=None):
    """`of_own` is a sharding for the slots with shapes of their own, such as SOAP's squares."""
    tx = optiframe.to_optax(spec)
    state = tx.init(params)
    if of_own:
        state.slots.by_param = jax.device_put(state.slots.by_param, of_own)

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(step, donate_argnums=(0, 1)).lower(params, state, params).compile()


def _model(layers, width, sharding):
    shapes = [(width, width)] * 4 + [(width, 4 * width), (4 * width, width)]
    return {
        f"layer{number}": {"kernel": jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding)}
        for number, shape in enumerate(shapes * layers)
    }


def main(devices, layers=8, width=256):
    jax.config.update("jax_num_cpu_devices", devices)
    mesh = jax.make_mesh((devices,), ("d",), (jax.sharding.AxisType.Auto,))
    rows, whole = jax.NamedSharding(mesh, jax.P("d")), jax.NamedSharding(mesh, jax.P())
    size = layers * 12 * width * width * 4
    print(f"{6 * layers} matrices of 3 shapes, {size / 1e6:.1f} MB, on {devices} devices\n")
    print("| Rule | Parameters | Owners | Share of products | Collectives | MB sent | Temp MB |")
    print("|---|---|---|---|---|---|---|")
    for rule in ("muon", "soap"):
        alone = counted(compiled_step(rule, _model(layers, width, None)))["multiplications"]
        ways = {"sharded": (rows, None), "replicated": (whole, None)}
        ways |= {"sharded, but not the squares": (rows, whole)} if rule == "soap" else {}
        for name, (sharding, of_own) in ways.items():
            for has_owners in (False, True):
                with contextlib.nullcontext() if has_owners else without_owners():
                    step = compiled_step(rule, _model(layers, width, sharding), of_own)
                x, temporary = counted(step, devices), step.memory_analysis().temp_size_in_bytes
                print(
                    f"| {rule} | {name} | {'yes' if has_owners else 'no'} "
                    f"| {x['multiplications'] / alone:.2f} | {x['collectives']} "
                    f"| {x['bytes'] / 1e6:.1f} | {temporary / 1e6:.1f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 4)
