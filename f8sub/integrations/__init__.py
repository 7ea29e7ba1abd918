"""Checkpoints as transformers models. transformers is imported only when one of these is called."""
