"""Code that runs beside cuda-bindings in any interpreter, and imports only `child_loop` of bitwatch."""
