"""These modules load image, patch and video encoders."""
