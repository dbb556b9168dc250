"""Each pretext task is one class in one file."""
