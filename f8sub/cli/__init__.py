"""The `f8sub` command."""

from .commands import main

__all__ = ["main"]
