"""What a Trainer is given: its options, its leaves, and how they are sharded."""
