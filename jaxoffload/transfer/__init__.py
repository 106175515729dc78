"""How weights and gradients are laid out on the host, and how they get there and back."""
