"""What the user asked for: the tree of weights, its place on the mesh, and the options."""
