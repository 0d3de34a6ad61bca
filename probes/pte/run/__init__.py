"""Running programs, and eager PyTorch, in their own environments."""
