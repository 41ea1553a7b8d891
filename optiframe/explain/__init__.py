"""What each parameter of a model gets under a spec."""
