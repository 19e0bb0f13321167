"""One rank: its model shard, its runner and the actor around them."""
