"""f8sub inside other libraries."""
