"""Results in MLflow, and the outbox in which they wait for it."""
