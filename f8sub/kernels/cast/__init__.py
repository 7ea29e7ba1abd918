"""Kernels that quantize a dense matrix."""
