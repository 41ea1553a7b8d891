"""Fails unless torch and JAX both compute on a GPU. Either would else use the CPU in silence."""

import sys

import jax
import torch


def main():
    sees = {"torch": torch.cuda.is_available(), "JAX": jax.default_backend() == "gpu"}
    if blind := [name for name, does in sees.items() if not does]:
        sys.exit("\n".join(f"{name} does not see a GPU." for name in blind))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, JAX {jax.__version__}")


if __name__ == "__main__":
    main()
