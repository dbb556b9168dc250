"""These modules carry the first frame's masks or joints through a video by matching patch tokens."""
