"""Runs a decoded kernel over the threads of many blocks at once."""
