"""This package compares settings across seeds on one collection."""
