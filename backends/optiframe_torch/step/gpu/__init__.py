"""The step as Triton kernels. Only `functions` and `jit` import Triton.

A step launches at most four, for any number of tensors, groups, members and dtypes: the gradients'
squares and accumulation, unless nothing needs them; schedules, counts, clipping's factor and the
decision to skip; the norms that such rules as LAMB need; and the rule with every stage. It sends a
small table when a gradient has a new address or a setting a new value. If some parameters fall
back, a schedule is a Python function, or the chain sums over all parameters, torch's operations do
the second kernel's work. DTensors take the kernels on their local shards, with one all-reduce for
each of the two sums.
"""
