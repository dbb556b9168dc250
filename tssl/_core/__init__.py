"""This package holds what every other one uses: errors, files, progress, devices and settings."""
