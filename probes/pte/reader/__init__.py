"""Reading .pte and .ptd files, with neither torch nor executorch."""
