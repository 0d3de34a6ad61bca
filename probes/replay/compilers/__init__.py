"""Getting PTX from CUDA source or from a Triton kernel, with no GPU."""
