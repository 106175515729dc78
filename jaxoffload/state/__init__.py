"""State on the host: who holds which elements, how they are encoded, and where they lie."""
