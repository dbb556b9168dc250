"""The zarr store of frame tokens, and the extraction that fills it."""
