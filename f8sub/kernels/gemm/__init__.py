"""GEMM kernels: a portable one, and Gluon kernels for Hopper."""
