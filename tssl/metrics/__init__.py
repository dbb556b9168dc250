"""These modules compute scores from plain arrays."""
