"""The one-pass kernel for CPU tensors."""
