"""Arrays, frames, streams and shards as one source of chunks."""
