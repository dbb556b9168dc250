"""This package shows the results of a run in one HTML file."""
