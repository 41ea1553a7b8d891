"""Where the state lives on Keras, and what runs the step there."""
