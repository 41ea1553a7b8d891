"""optiframe against optax on a GPU."""

import jax
import optax
from jax_cpu import plain, row, stock_adamw, stock_chain
from timing import LEGEND, print_table
from workloads import ADAMW, CHAIN, GPU_MODELS, LAMB


def stock_lamb(shapes):
    return plain(optax.lamb(LAMB["lr"], weight_decay=LAMB["weight_decay"]), shapes)


def main():
    print(f"{jax.devices('gpu')[0].device_kind}, JAX {jax.__version__}. {LEGEND}")
    rows = [
        ("AdamW", ADAMW, stock_adamw),
        ("chain", CHAIN, stock_chain),
        ("LAMB", LAMB, stock_lamb),
    ]
    print_table(["JAX on a GPU against optax", *GPU_MODELS], (row(*x, GPU_MODELS) for x in rows))


if __name__ == "__main__":
    main()
