"""A spec resolved against a list of parameters, and the advice that this brings."""
