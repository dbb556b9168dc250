"""Retrieval and linear-probe scores."""
