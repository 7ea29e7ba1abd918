"""Kernels for a float8 KV cache. Only this file and `tiles` import without Triton."""
