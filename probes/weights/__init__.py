"""The `weights` family: whether one checkpoint is a faithful conversion of another."""
