"""Runtime environments, child processes, timing and machine facts."""
