"""What the command line's larger commands do. `cli` holds their arguments, and what they print."""
