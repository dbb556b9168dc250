"""Finding, decoding and augmenting videos."""
