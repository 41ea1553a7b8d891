"""Runs two optimizers on the same gradients, and tells why they differ.

- A *side* is one of the two optimizers: a is the reference, and b is the port.
- A side's *reading* is the spec read from its settings. It is *whole* if it tells all that the
  side does.
- A *path* is an array, by step and element, of how far each weight is from its start.
- A *move* is the change of the weights in one step. Sides *part* when they exceed the tolerance.
"""
