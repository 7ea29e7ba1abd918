"""Gluon kernels for compute capability 9.0, built on TMA, warp-group MMA and programmatic dependent launch."""
