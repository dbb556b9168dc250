"""The training loop, and stage two on top of it."""
