"""What f8sub knows of other libraries' modules."""
