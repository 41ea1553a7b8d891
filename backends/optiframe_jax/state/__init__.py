"""The optax state: its layout, its settings, and how it is restored."""
