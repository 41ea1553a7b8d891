"""Specs: reading, checking and writing an optimizer's description."""

from optiframe.spec.spec import FORMAT, Spec, SpecLike

__all__ = ["FORMAT", "Spec", "SpecLike"]
