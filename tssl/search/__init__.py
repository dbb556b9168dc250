"""FAISS indexes of video features."""
