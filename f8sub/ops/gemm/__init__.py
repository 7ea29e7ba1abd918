"""The backends that compute a GEMM, and the choice between them."""
