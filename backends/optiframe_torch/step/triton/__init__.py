"""Passes as Triton kernels, one for each level. Only `functions` and `jit` import Triton."""
