"""Engines run an encoder: PyTorch on any device, or OpenVINO on a CPU. Only this package imports OpenVINO."""

import os

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # without this, it sends usage reports from its import on
