"""Training that changes the encoder: stage one, joint training and fine-tuning."""
