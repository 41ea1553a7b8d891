"""What an optimizer keeps between steps, and the operations on that state.

A backend gives a `storage`. `life` resets, copies and restores what is in it, `averaging` reads the
averaged weights, and `hyperparams` reads and writes the settings.
"""
