"""Code that runs beside ttnn."""
