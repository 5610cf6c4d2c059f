"""Keeps batch axes sharded. Each device runs a kernel on its own batch items, with whole core axes."""
