"""One step of either scan, for decoding."""
