"""What runs a step on torch: kernels that are compiled from its passes, and torch's operations.

A *cohort* is a set of parameters with the same rule, stages and settings. An *entry* is a
parameter's dict in `optimizer.state`. A *sample* is a few of a parameter's elements, kept in order
to notice when someone has replaced its weights. A parameter *falls back* if torch's operations
update it.
"""
