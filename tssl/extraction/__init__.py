"""These modules fill a cache, from videos or from imported features."""
