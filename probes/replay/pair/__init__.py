"""Two versions of a kernel, run on the inputs of one captured launch."""
