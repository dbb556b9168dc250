"""This package scores features by retrieval and by a linear probe."""
