"""Features -> distances, matrices and neighbours, in blocks. No method is known here by name."""
