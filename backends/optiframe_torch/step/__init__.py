"""What runs a step on torch: the kernels, and torch's own operations.

A *cohort* is a set of parameters with the same rule, stages and settings. A *tally* is a count of
one parameter, and a *counter* is one of the whole run. An *entry* is a parameter's dict in
`optimizer.state`. A *sample* is a few of a parameter's elements, kept in order to notice when
someone has replaced its weights. A parameter *falls back* if torch's operations update it.
"""
