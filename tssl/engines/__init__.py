"""Engines run a frozen encoder in PyTorch or OpenVINO."""
