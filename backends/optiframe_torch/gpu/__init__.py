"""The step as Triton kernels. Only `functions` and `jit` import Triton."""
