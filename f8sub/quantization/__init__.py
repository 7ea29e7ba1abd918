"""Changing a model: configs, the choice of layers, `quantize_`, `calibrate_`, `fuse_` and their reports."""
