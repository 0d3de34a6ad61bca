"""Tensor comparison, which every family uses."""
