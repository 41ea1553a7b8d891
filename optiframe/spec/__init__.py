"""Specs: reading, checking and writing an optimizer's description."""

from optiframe.spec.spec import FORMAT, Spec, SpecLike, chain_keys

__all__ = ["FORMAT", "Spec", "SpecLike", "chain_keys"]
