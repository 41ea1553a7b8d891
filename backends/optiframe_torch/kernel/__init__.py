"""The one-pass path: the chain traced once and compiled to a loop over raw CPU memory."""
