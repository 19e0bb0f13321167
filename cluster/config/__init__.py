"""Settings as users write them, and what they resolve to for one model."""
