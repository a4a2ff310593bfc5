"""Live objects to and from flat tensors and values, with one adapter for each kind."""
