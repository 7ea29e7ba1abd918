"""The ways to compute a product on plain tensors, and the one place that chooses between them."""
