"""Where a probe's files are, and the readers that several families need."""
