"""Scheduling: which tokens run in which step. Imports neither Ray nor torch."""
