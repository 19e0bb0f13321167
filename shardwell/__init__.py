"""Tensor-parallel LLM serving on Ray that recovers from faults instead of crashing."""
