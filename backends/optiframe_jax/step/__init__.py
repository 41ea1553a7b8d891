"""Where the state lives on JAX, and what runs the step there."""
