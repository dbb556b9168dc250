"""Errors, files, progress, devices and settings, which every other package uses."""
