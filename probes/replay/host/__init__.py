"""Captures that are made from arrays in the host's memory, with no GPU."""
