"""Ray, hosts and devices: where each rank runs."""
