"""This package holds the training loop and the trainers that use it."""
