"""The compact codes, worked out on mantissas and exponents and not on bits."""

import numpy as np

GOLDEN_STRIDE = round(2**16 * (3 - 5**0.5) / 2) | 1


def share(count):
    """The dither of a parameter's update number `count`, from 1, as a share of a spacing."""
    return (count + ((count - 1) // 128) ** 2) * GOLDEN_STRIDE % 2**16 / 2**16


def _cut(x, digits, dither):
    """The exponent of |x|, and its mantissa in whole spacings, from 2**digits up."""
    mantissa, exponent = np.frexp(np.abs(np.float64(np.float32(x))))
    return exponent, np.floor(mantissa * 2 ** (digits + 1) + dither)


def in_bfloat16(x, dither):
    exponent, steps = _cut(x, 7, dither)
    return np.sign(x) * np.ldexp(steps / 256, exponent)


def in_8_bits(x, dither, is_signed, block):
    exponent, steps = _cut(np.reshape(x, (-1, block)), 3, dither + 2**-17)
    levels = np.where(steps > 0, 8 * exponent + steps - 8, -(10**6))
    lowest = levels.max(1, keepdims=True) - (126 if is_signed else 254)
    kept = np.maximum(levels, lowest)
    sizes = np.ldexp((8 + kept % 8) / 16, np.int64(kept // 8)).reshape(np.shape(x))
    if not is_signed:
        return sizes
    is_lost = (levels < lowest).reshape(np.shape(x)) & (np.abs(x) / sizes + dither + 2**-17 <= 1)
    return np.where(is_lost, 0.0, np.sign(x) * sizes)
