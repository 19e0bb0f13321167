"""One deployment: its replicas, its gateway and its records."""
