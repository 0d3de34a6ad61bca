"""The second look, which tells rounding that has grown from layer to layer from a fault."""
