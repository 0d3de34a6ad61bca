"""Naming each difference between two programs."""
