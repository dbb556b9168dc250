"""These modules build Video Swin and TimeSformer from image encoders."""
