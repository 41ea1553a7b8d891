"""The one adapter to a user's network, for the approximators and the transformer alike."""
