"""What runs a step on torch: the kernels, and torch's own operations."""
