"""Image files and arrays to 8-bit pixels: the parts of `data.decode`, and decoding on all cores."""
