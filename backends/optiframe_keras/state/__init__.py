"""The state in Keras's variables, and how it is saved and loaded."""
