"""Faults that a run in lock step would hide: races, undefined values and misused barriers."""
