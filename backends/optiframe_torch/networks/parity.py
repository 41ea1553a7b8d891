"""The parity check's network in torch."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from optiframe.parity import task


@contextlib.contextmanager
def network(weights: task.Weights, dtype: str) -> Iterator[tuple[Any, Callable[..., Any]]]:
    with torch.device("meta"):  # Drawing initial weights would move the caller's random state.
        layers = OrderedDict(
            hidden=nn.Linear(task.PIXELS, task.WIDTH),
            norm=nn.LayerNorm(task.WIDTH, eps=task.NORM_EPS),
            tanh=nn.Tanh(),
            head=nn.Linear(task.WIDTH, task.CLASSES),
        )
    model = nn.Sequential(layers)
    values = [torch.tensor(x.T.astype(dtype, order="C")) for x in weights.values()]
    model.load_state_dict(dict(zip(model.state_dict(), values, strict=True)), assign=True)
    yield model, lambda m, x, y: nn.functional.cross_entropy(m(torch.tensor(x)), torch.tensor(y))
