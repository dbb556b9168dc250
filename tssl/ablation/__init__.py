"""Grids of settings and seeds over one collection."""
