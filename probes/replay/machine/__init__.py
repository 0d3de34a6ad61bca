"""What instructions are built on: threads with their registers and memory, and the decoder that binds operands."""
