"""Runs and trains a user's network, for the approximators and the transformer alike."""
