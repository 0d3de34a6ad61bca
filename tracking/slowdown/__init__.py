"""Finding a step in a history of timings."""
