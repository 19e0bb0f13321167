"""The `shardwell` command."""
