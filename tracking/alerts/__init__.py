"""When an alert opens and closes, its log, and its delivery."""
