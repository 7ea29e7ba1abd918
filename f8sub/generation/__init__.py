"""`generate` on a fused model: transformers prepares the call, and our loop replays each step as a CUDA graph."""

from .paths import add_fast_loop_, explain_generate

__all__ = ["add_fast_loop_", "explain_generate"]
