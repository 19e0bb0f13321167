"""Everything above the workers: settings, placement, drivers, the gateway and the CLI."""
