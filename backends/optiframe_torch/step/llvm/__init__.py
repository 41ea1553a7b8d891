"""Passes as machine code for the CPU.

Using llvmlite directly skips Numba's import and type inference, and explicit vector code does not
depend on a loop being auto-vectorised.
"""
