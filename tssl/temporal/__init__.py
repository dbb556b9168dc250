"""These are the parts of stage two: its clips, its pretext tasks and its model."""
