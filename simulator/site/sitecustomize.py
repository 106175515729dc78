"""JAX starts its CUDA plugin only if it finds a card's device file."""

import os.path

_exists = os.path.exists
os.path.exists = lambda path: path == "/dev/nvidia0" or _exists(path)
