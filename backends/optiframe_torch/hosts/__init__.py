"""Adapters for other libraries' trainers. Each module imports its host."""
