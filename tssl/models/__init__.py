"""The temporal head, and the video features read from it."""
