"""These modules turn a video's tokens into one vector."""
