"""Carrying a first frame's masks or joints through a video, by its patch tokens."""
