"""The host's side of training: from a gradient to new weights."""
