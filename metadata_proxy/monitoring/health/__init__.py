"""Status routes, the health listener and metrics."""
