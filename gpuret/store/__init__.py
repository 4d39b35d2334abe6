"""The index on disk and in memory: a manifest over immutable, checksummed shards."""
