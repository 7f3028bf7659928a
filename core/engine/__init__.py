"""A small engine that runs checkpoints through a selection. It holds no kernel of its own."""
