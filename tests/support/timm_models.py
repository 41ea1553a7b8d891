"""timm, which imports torchvision for its data loaders. No build of that loads beside the CPU's
torch, and no model uses it, so it has a stand-in during the import."""

import sys
from unittest import mock

_PARTS = ["", ".ops", ".ops.misc", ".models", ".models.feature_extraction", ".datasets"]
_PARTS += [".transforms", ".transforms.functional"]


def load():
    stand_in = mock.MagicMock(FrozenBatchNorm2d=type("FrozenBatchNorm2d", (), {}))
    stand_in.ToTensor = stand_in.transforms.ToTensor = object
    sys.modules.update({f"torchvision{part}": stand_in for part in _PARTS})
    try:
        import timm.optim
        import timm.utils
    finally:
        for part in _PARTS:
            del sys.modules[f"torchvision{part}"]
    return timm
