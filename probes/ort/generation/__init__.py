"""Judging a language model by what it generates. docs/generation.md explains the method."""
