"""These modules store frame tokens in a zarr cache, read them back, and keep the cache sound."""
