"""Finding the cause of a failing cell. docs/causes.md explains the method."""
