"""A table that the host fills and the device reads, sent only when it has changed."""

import numpy as np
import torch
from torch import Tensor

from optiframe_torch import capture
from optiframe_torch.ops import TorchOps

SPARES = 64


class Pointers:
    """A table of addresses, with a copy on the device.

    A captured graph sends its table again in each replay, from pinned memory that nothing may
    reuse. None can be allocated during a capture, so some is held in reserve.
    """

    def __init__(self, shape: tuple[int, int], device: torch.device) -> None:
        self._host, self._xp = np.zeros(shape, np.int64), TorchOps(device)
        self.width = shape[1]
        self._like = torch.empty(0, dtype=torch.int64, device=device)
        self._sent: Tensor | None = None
        self._spares: list[Tensor] = []
        self._captured: dict[bytes, Tensor] = {}
        self._is_in_a_graph = False

    def edit(self) -> np.ndarray:
        self._sent = None
        return self._host

    def begin_step(self, capturing: bool) -> None:
        if capturing or self._is_in_a_graph:
            self._sent = None
        self._is_in_a_graph = capturing
        if not capturing and len(self._spares) < SPARES:
            shape, pinned = (SPARES - len(self._spares), *self._host.shape), self._like.is_cuda
            spares = torch.empty(shape, dtype=torch.int64, device="cpu", pin_memory=pinned)
            self._spares += spares.unbind()

    def on_device(self) -> Tensor:
        if self._sent is None and self._is_in_a_graph:
            self._sent = torch.empty_like(source := self._kept(), device=self._like.device)
            self._sent.copy_(source, non_blocking=True)
        elif self._sent is None:
            self._sent = self._xp.convert(self._host, self._like)
        return self._sent

    def _kept(self) -> Tensor:
        if (key := self._host.tobytes()) not in self._captured:
            if not self._spares:
                capture.refuse(
                    f"more than {SPARES} steps in a row", "Take an ordinary one between."
                )
            self._captured[key] = self._spares.pop()
            self._captured[key].numpy()[:] = self._host
        return self._captured[key]
