"""These modules build and query FAISS indexes of video features."""
