"""A model's mathematics. Nothing here knows of a file."""
