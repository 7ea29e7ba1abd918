"""Number formats, scale grids, settings and the arithmetic that defines f8sub's numbers."""
