"""The state in a torch optimizer's `state` and `param_groups`, and how it is saved and loaded."""
