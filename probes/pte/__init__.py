"""The `pte` family: what a re-export changed in an ExecuTorch program, and whether it computes the same."""
