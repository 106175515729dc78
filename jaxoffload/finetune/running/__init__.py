"""A run: its loop, its checkpoints, and what it writes and prints."""
