"""One call of an optimizer.

`run.run_step` decides what happens, `scalars` does its work on single numbers, and an `executor`
runs the arithmetic of `elementwise` on the arrays.
"""
