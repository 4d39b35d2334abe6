"""What can be listed, opened and stamped: files, URLs, archives, objects in memory, and tables."""
