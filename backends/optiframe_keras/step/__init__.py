"""What runs a step on each of Keras's backends."""
