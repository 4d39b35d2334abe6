"""Sources -> batches of pixels: listing, decoding in worker processes, cutting, and the copy to the device."""
