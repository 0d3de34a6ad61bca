"""Inputs: from files, arrays or a generator, and as the files in which they reach a side."""
