"""From the files that --data names to packed rows of tokens."""
