"""Attention over a float8 cache, on plain tensors."""
