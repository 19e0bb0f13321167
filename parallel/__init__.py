"""Tensor parallelism: the shard plan, the sharded layers and the collectives."""
