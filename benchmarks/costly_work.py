"""Work that costs torch's CPU kernels much more than AdamW does on the same tensors."""

import warnings

from timing import interleaved, print_table
from torch_cpu import ours, parameters
from workloads import ADAMW, MODELS

CONVOLUTIONS = [(128, 128, 3, 3)] * 8
ROWS = {
    "adafactor on 3 x 3 convolutions": ({"name": "adafactor"}, CONVOLUTIONS),
    "sm3 on 3 x 3 convolutions": ({"name": "sm3"}, CONVOLUTIONS),
    "a general exponent": ({"name": "ftrl", "lr_power": -0.3}, MODELS["medium"]),
    "gradient_noise": (ADAMW | {"gradient_noise": True}, MODELS["medium"]),
}


def over_adamw(spec, shapes):
    steps = {"it": ours(spec, parameters(shapes)), "adamw": ours(ADAMW, parameters(shapes))}
    times = interleaved(steps, 2.0)
    return f"{times['it'] / times['adamw']:.1f}"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print_table(["work", "its time over AdamW's"], ((x, over_adamw(*ROWS[x])) for x in ROWS))
