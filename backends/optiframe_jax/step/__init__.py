"""What runs a step on JAX, and the checks around it."""
