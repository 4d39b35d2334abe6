"""Files and arrays -> pixels: listing, decoding, and cutting into pieces."""
