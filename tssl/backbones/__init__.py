"""Video transformers that are inflated from image encoders: Video Swin and TimeSformer."""
