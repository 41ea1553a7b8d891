"""The table of addresses through which kernels find a step's tensors."""

import numpy as np
import torch
from torch import Tensor

from optiframe_torch import capture

SPARES = 64


class Pointers:
    """The host fills the table, and a device gets a copy whenever it has changed.

    The copy is sent from pinned memory, since one from other memory may wait for the device. A
    captured graph sends it again in each replay, so nothing may reuse that memory. None can be
    allocated during a capture, so some is held in reserve.
    """

    def __init__(self, length: int, device: torch.device) -> None:
        self.host, self._device = np.zeros(length, np.int64), device
        self._sent: Tensor | None = None
        self._spares: list[Tensor] = []
        self._captured: dict[bytes, Tensor] = {}
        self._is_in_a_graph = False

    def edit(self) -> np.ndarray:
        self._sent = None
        return self.host

    def _pinned(self, *rows: int) -> Tensor:
        shape, is_cuda = (*rows, len(self.host)), self._device.type == "cuda"
        return torch.empty(shape, dtype=torch.int64, device="cpu", pin_memory=is_cuda)

    def begin_step(self, capturing: bool) -> None:
        if capturing or self._is_in_a_graph:
            self._sent = None
        self._is_in_a_graph = capturing
        if not capturing and len(self._spares) < SPARES:
            self._spares += self._pinned(SPARES - len(self._spares)).unbind()

    def on_device(self) -> Tensor:
        if self._sent is None:
            # torch does not reuse pinned memory before the copy from it is done.
            source = self._kept() if self._is_in_a_graph else self._pinned()
            source.numpy()[:] = self.host
            self._sent = torch.empty_like(source, device=self._device)
            self._sent.copy_(source, non_blocking=True)
        return self._sent

    def _kept(self) -> Tensor:
        if (key := self.host.tobytes()) not in self._captured:
            if not self._spares:
                capture.refuse(
                    f"more than {SPARES} steps in a row", "Take an ordinary one between."
                )
            self._captured[key] = self._spares.pop()
        return self._captured[key]
