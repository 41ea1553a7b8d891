"""torch's state dict: what we write, and how we read our own and a stock optimizer's."""
