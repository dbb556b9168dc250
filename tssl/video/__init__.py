"""These modules find, decode, augment and write videos."""
