"""Loading, saving and caching for transformers' models."""
