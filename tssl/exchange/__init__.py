"""Tokens and vectors, out to other tools and in from them."""
