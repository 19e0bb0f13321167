"""The parts of cluster_rehearsal.py."""
