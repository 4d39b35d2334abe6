"""Work that runs long or writes to disk: indexing, resumable outputs and upkeep."""
