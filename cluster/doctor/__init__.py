"""Checks of a machine or a cluster: facts from each host, and what they mean."""
