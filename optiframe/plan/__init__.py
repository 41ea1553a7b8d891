"""Resolves a spec against a list of parameters, and warns of what looks like a mistake."""
