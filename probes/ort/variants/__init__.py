"""The cases that bitwatch adds to the first: ordinary ones, which can fail a cell, and edge cases."""
