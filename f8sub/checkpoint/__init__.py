"""Model folders, without transformers: reading the float8 formats of other tools, and writing compressed-tensors."""
