"""Where the state lives on torch, and what runs the step there."""
