"""Attention over float8 keys and values. Importing it registers its ops."""

from . import sdpa  # noqa: F401
