"""These modules learn labels from a cache, and find structure without any."""
