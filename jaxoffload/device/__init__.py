"""What the device runs, and how gradients and weights get to the host and back."""
