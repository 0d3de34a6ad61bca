"""Scripts that run inside a runtime's environment: Python 3.8, numpy and that runtime, never bitwatch."""
