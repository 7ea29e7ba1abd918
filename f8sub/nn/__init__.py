"""The modules that f8sub puts into a model."""
