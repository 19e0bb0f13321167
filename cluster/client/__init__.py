"""The caller's side: routing requests to replicas, and the Python handle."""
