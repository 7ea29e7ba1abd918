"""Attention over float8 keys and values."""
